"""Between uint8 images and the engine's tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vstain.align.features import density
from vstain.images import Pixels


def to_batch(images: Sequence[Pixels]) -> Tensor:
    """Images of one size as (B, 3, H, W) in [-1, 1]."""
    stacked = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()
    return stacked.float().div_(127.5).sub_(1)


def to_pixels(image: Tensor) -> Pixels:
    """(3, H, W) in [-1, 1] as an image."""
    levels = (image + 1).mul_(127.5).round_().clamp_(0, 255).byte()
    return levels.permute(1, 2, 0).contiguous().numpy()


def overlay(fixed: Pixels, moving: Pixels) -> Pixels:
    """The fixed image in magenta and the moving one in green: grey where they agree."""
    planes = density(to_batch([fixed, moving]))[:, 0].numpy()
    low, high = np.percentile(planes, [5, 98], axis=(1, 2), keepdims=True)
    ours, theirs = (255 * (1 - ((planes - low) / (high - low + 0.02)).clip(0, 1))).astype(np.uint8)
    return np.dstack([theirs, ours, theirs])
