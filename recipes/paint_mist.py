"""PAINT-s on MIST's official split, registered first. data.marker picks the marker."""

extends = ["paint_s", "data/mist"]

data = dict(align=True, val_fraction=0.02)

stages = dict(he_tokenizer=dict(epochs=60), ihc_tokenizer=dict(epochs=60))
