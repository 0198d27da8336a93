"""PAINT on IHC4BC, H&E to HER2. Add folds/2, folds/3 or folds/4 for the other folds."""

extends = ["paint_ihc4bc"]

data = dict(marker="HER2")
