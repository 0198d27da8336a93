"""Registered metrics, shared by validation and evaluation. Each variant has its own name."""

from vstain.metrics import perceptual, pixels

__all__ = ["perceptual", "pixels"]
