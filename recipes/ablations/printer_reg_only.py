"""Reg-only: registration without style prototypes."""

extends = ["printer"]

model = dict(style=None)
