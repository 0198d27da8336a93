"""No-Adversarial: the critic judges the unwarped image."""

extends = ["printer"]

stages = dict(translator=dict(losses=dict(adversarial=dict(view="unwarped"))))
