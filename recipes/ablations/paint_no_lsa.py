"""Without latent-space alignment."""

extends = ["paint"]

stages = dict(translator=dict(losses=dict(lsa=None)))
