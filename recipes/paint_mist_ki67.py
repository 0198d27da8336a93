"""PAINT-s on MIST, H&E to Ki67."""

extends = ["paint_mist"]

data = dict(marker="Ki67")
