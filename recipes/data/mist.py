"""MIST as it is downloaded."""

data = dict(dataset=dict(type="mist"))
