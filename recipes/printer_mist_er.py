"""PRINTER on MIST, H&E to ER."""

extends = ["printer", "data/mist"]

data = dict(marker="ER", val_fraction=0.02)
