"""Registered metrics, shared by validation and evaluation. Each variant has its own name."""

from vstain.metrics import dab, distributions, perceptual, pixels

__all__ = ["dab", "distributions", "perceptual", "pixels"]
