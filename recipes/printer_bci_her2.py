"""PRINTER on BCI, H&E to HER2."""

extends = ["printer", "data/bci"]

data = dict(marker="HER2", val_fraction=0.02)
