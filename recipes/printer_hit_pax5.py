"""PRINTER on HIT, H&E to PAX5."""

extends = ["printer", "data/hit"]

data = dict(marker="PAX5", val_fraction=0.02)
