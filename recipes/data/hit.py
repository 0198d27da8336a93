"""HIT as it is downloaded."""

data = dict(dataset=dict(type="hit"))
