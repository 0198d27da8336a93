"""No-NMI: without the similarity barrier."""

extends = ["printer"]

stages = dict(translator=dict(losses=dict(nmi=None)))
