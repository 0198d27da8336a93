"""Between uint8 images and the engine's tensors."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from vstain.align.features import density
from vstain.images import Pixels
from vstain.tensors import to_tensor


def to_batch(images: Sequence[Pixels]) -> Tensor:
    """Images of one size as (B, 3, H, W) in [-1, 1]."""
    return to_tensor(np.stack(images)).contiguous()


def overlay(fixed: Pixels, moving: Pixels) -> Pixels:
    """The fixed image in magenta and the moving one in green: grey where they agree."""
    planes = density(to_batch([fixed, moving]))[:, 0].numpy()
    low, high = np.percentile(planes, [5, 98], axis=(1, 2), keepdims=True)
    ours, theirs = (255 * (1 - ((planes - low) / (high - low + 0.02)).clip(0, 1))).astype(np.uint8)
    return np.dstack([theirs, ours, theirs])
