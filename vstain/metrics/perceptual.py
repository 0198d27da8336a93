"""Distances between a pair's deep features."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vstain import backbones
from vstain.metrics.base import FeatureMetric
from vstain.registries import METRICS


@torch.no_grad()
def _lpips_features(network: Any, images: Tensor) -> list[Tensor]:
    images = images.to(network.scaling_layer.shift.device, memory_format=torch.channels_last)
    maps = network.net(network.scaling_layer(images / 127.5 - 1))
    return [each.div_(each.norm(dim=1, keepdim=True) + 1e-10) for each in maps]


@METRICS.register("lpips")
class LPIPS(FeatureMetric):
    """LPIPS v0.1 on VGG16 (Zhang et al. 2018, eq. 1)."""

    higher_is_better = False
    smallest = 16

    def __init__(self, *, device: torch.device | str = "cpu") -> None:
        self.network: Any = backbones.lpips_vgg(torch.device(device))
        self.extract = partial(_lpips_features, self.network)

    def compare(self, predicted: list[Tensor], real: list[Tensor]) -> Tensor:
        layers = zip(self.network.lins, predicted, real, strict=True)
        terms = [lin((x - y).square_().mean((2, 3), keepdim=True)) for lin, x, y in layers]
        return torch.stack(terms).sum(0).flatten()
