"""PAINT-s on MIST, H&E to HER2."""

extends = ["paint_mist"]

data = dict(marker="HER2")
