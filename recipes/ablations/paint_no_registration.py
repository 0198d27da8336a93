"""Without registering the pairs. Put it after the data set's recipe."""

extends = ["paint"]

data = dict(align=False)
