"""Without the last stage's pixel loss."""

extends = ["paint"]

stages = dict(head=dict(losses=dict(pixel=None)))
