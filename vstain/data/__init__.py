"""Paired H&E and IHC tiles: layouts, splits and batches."""
