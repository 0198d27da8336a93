from itertools import pairwise
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from vstain.components.registration.search import block_match
from vstain.contracts import RegistrationNet
from vstain.hardware import full_precision
from vstain.registries import REGISTRATIONS
from vstain.warps import warp


@REGISTRATIONS.register("affine")
class AffineNet(RegistrationNet):
    """One affine map for each pair, so it cannot change the shape of a nucleus.

    Two (B, 3, H, W) images to a (B, 2, H, W) field. A small net votes for a shift at each point of
    a coarse grid, starting from block matching within `search` pixels, and the map is the
    least-squares fit to the votes.
    """

    def __init__(
        self,
        width: PositiveInt = 32,
        search: NonNegativeInt = 32,
        moving: Literal["source", "output"] = "source",
    ) -> None:
        super().__init__()
        self.votes = nn.Sequential()
        for narrow, wide in pairwise([6, width, width, width]):
            self.votes.extend([nn.Conv2d(narrow, wide, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)])
        last = nn.Conv2d(width, 2, 3, padding=1, bias=False)
        nn.init.normal_(last.weight, std=1e-5)
        self.votes.append(last)
        self.search, self.moving = search, moving

    def forward(self, moving: Tensor, fixed: Tensor) -> Tensor:
        size = fixed.shape[2:]
        start = _nearest_affine(block_match(moving, fixed, self.search), size)
        votes = self.votes(torch.cat([warp(moving, start), fixed], dim=1))
        return start + _nearest_affine(8 * votes, size)


def _nearest_affine(votes: Tensor, size: torch.Size) -> Tensor:
    def basis(shape: torch.Size) -> Tensor:
        identity = torch.eye(2, 3, device=votes.device)[None]
        points = F.affine_grid(identity, [1, 1, *shape], align_corners=False)[0]
        return F.pad(points, [0, 1], value=1.0)

    with full_precision(votes):
        # On a symmetric grid x, y and 1 are orthogonal, so least squares is a projection.
        coarse = basis(votes.shape[2:])
        weights = torch.einsum("bchw,hwk->bck", votes.float(), coarse)
        weights = weights / coarse.square().sum((0, 1)).clamp_min(1e-6)
        return torch.einsum("bck,hwk->bchw", weights, basis(size))
