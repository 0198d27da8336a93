"""Staining files: an image, a slide, or a folder of either."""
