"""PAINT on a fold of IHC4BC, registered first. data.marker picks the marker."""

extends = ["paint", "data/ihc4bc"]

data = dict(align=True, val_fraction=0.05)
