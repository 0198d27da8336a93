"""Without image-space alignment."""

extends = ["paint"]

stages = dict(translator=dict(losses=dict(isa=None)))
