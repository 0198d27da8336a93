"""Between uint8 pixels and the tensors that networks take."""

import numpy as np
import torch
from torch import Tensor

from vstain.images import Pixels


def to_tensor(pixels: Pixels | Tensor, device: torch.device | str = "cpu") -> Tensor:
    """uint8 (B, H, W, 3) to float (B, 3, H, W) in [-1, 1], channels-last."""
    if isinstance(pixels, np.ndarray):
        pixels = torch.from_numpy(np.require(pixels, requirements=("C", "W")))
    return pixels.to(device).permute(0, 3, 1, 2).float().div_(127.5).sub_(1)


def to_pixels(images: Tensor) -> Pixels:
    """The inverse of `to_tensor`, for a batch or one image."""
    levels = images.detach().float().add(1).mul_(127.5).round_().clamp_(0, 255).byte()
    return levels.movedim(-3, -1).contiguous().cpu().numpy()
