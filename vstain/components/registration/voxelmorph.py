from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from vstain.components.registration.search import block_match
from vstain.contracts import RegistrationNet
from vstain.errors import VstainError
from vstain.registries import REGISTRATIONS
from vstain.warps import integrate, resize_field, warp


def _unit(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1)
    return nn.Sequential(conv, nn.LeakyReLU(0.2, inplace=True))


@REGISTRATIONS.register("voxelmorph")
class VoxelMorph(RegistrationNet):
    """GapBridge's net (PRINTER section 3.2): a U-Net whose velocity is integrated, so never folds.

    Two (B, 3, H, W) images to a (B, 2, H, W) field. The net sees them shrunk `shrink` times. With
    `search`, block matching within that many pixels gives a start, and the net corrects it.
    """

    def __init__(
        self,
        down: Sequence[PositiveInt] = (16, 32, 32, 64, 64, 64),
        up: Sequence[PositiveInt] = (64, 64, 64, 32, 32, 32),
        integration_steps: NonNegativeInt = 7,
        shrink: PositiveInt = 1,
        search: NonNegativeInt = 0,
        moving: Literal["source", "output"] = "source",
    ) -> None:
        super().__init__()
        if len(down) != len(up) or not down:
            raise VstainError(f"voxelmorph needs as many `up` widths as `down`: {up} and {down}.")
        skips = [6, *down]
        self.down = nn.ModuleList(_unit(a, b, stride=2) for a, b in pairwise(skips))
        joined = [skips[-1], *(width + skip for width, skip in zip(up, skips[-2::-1], strict=True))]
        self.up = nn.ModuleList(_unit(a, b) for a, b in zip(joined[:-1], up, strict=True))
        flow = nn.Conv2d(16, 2, 3, padding=1, bias=False)
        nn.init.normal_(flow.weight, std=1e-5)
        self.last = nn.Sequential(_unit(joined[-1], 16), flow)
        self.steps, self.shrink, self.search = integration_steps, shrink, search
        self.moving = moving

    def forward(self, moving: Tensor, fixed: Tensor) -> Tensor:
        size = fixed.shape[2], fixed.shape[3]
        start = None
        if self.search:
            start = block_match(moving, fixed, self.search)
            moving = warp(moving, start)
        x = F.avg_pool2d(torch.cat([moving, fixed], dim=1), self.shrink, ceil_mode=True)
        x = x.contiguous(memory_format=torch.channels_last)
        skips = []
        for layer in self.down:
            skips.append(x)
            # oneDNN's bfloat16 gradient of a strided convolution is garbage on a one-column map.
            x = layer(F.pad(x, [0, 1]) if x.shape[3] == 1 else x)
        for layer, skip in zip(self.up, reversed(skips), strict=True):
            x = torch.cat([F.interpolate(layer(x), skip.shape[2:]), skip.to(x.dtype)], dim=1)
        half = (x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2
        velocity = resize_field(self.last(x).contiguous(), half)
        if start is not None:
            velocity = velocity + resize_field(start, half)
        return resize_field(integrate(velocity, self.steps), size)
