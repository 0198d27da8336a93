"""PAINT-s on MIST, H&E to ER."""

extends = ["paint_mist"]

data = dict(marker="ER")
