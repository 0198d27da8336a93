"""Without the last stage's adversarial loss."""

extends = ["paint"]

stages = dict(head=dict(losses=dict(adversarial=None)))
