"""BCI as it is downloaded."""

data = dict(dataset=dict(type="bci"))
