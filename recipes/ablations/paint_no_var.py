"""Without VAR: the fine-tuned decoder reads the translator's latent."""

extends = ["paint"]

model = dict(head=None)
