"""PRINTER on HIT, H&E to CD3."""

extends = ["printer", "data/hit"]

data = dict(marker="CD3", val_fraction=0.02)
