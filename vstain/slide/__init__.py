"""Whole slides: reading, finding tissue and writing pyramids. Nothing here imports torch."""
