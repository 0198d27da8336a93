"""Learnable Vector: one learned style in place of the prototypes."""

extends = ["printer"]

model = dict(style=dict(type="learned_vector"))
