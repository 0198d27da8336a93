"""PAINT-s on MIST, H&E to PR."""

extends = ["paint_mist"]

data = dict(marker="PR")
