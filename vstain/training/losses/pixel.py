"""Losses on the pixels themselves."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from vstain.components.layers import binomial_blur, masked_mean
from vstain.hardware import full_precision
from vstain.registries import LOSSES
from vstain.training.losses.base import PairwiseLoss
from vstain.training.step import View, ViewName


@LOSSES.register("l1")
class L1(PairwiseLoss):
    """The mean absolute difference: PRINTER's pixel term (eq. 5), and PAINT's LSA and ISA."""

    def compare(self, view: View) -> Tensor:
        return masked_mean((view.prediction - view.target).abs(), view.mask)


@LOSSES.register("pyramid")
class Pyramid(PairwiseLoss):
    """L1 over a Gaussian pyramid (PRINTER eq. 5), as the mean of its weighted levels.

    The levels are the blurred image at each scale, from fine to coarse, and the last decimated one.
    """

    def __init__(
        self, view: ViewName = "output", levels: Sequence[NonNegativeFloat] = (1, 1, 1, 1, 1, 1)
    ) -> None:
        super().__init__(view)
        self.levels = levels

    def compare(self, view: View) -> Tensor:
        # The pyramid is linear, so that of the difference is the difference of the two.
        x, errors = (view.prediction - view.target).float(), []
        with full_precision(x):
            for _ in self.levels[1:]:
                if min(x.shape[2:]) > 2:
                    x = binomial_blur(x, [1, 4, 6, 4, 1])
                errors.append(x.abs().mean())
                x = x[..., ::2, ::2]
        return (torch.stack([*errors, x.abs().mean()]) * x.new_tensor(self.levels)).mean()
