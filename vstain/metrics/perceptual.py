"""Distances between a pair's deep features."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from vstain import backbones
from vstain.metrics.base import Extractor, FeatureMetric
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
    smallest, most_pixels = 16, 3072**2
    name = "lpips_vgg16"

    def __init__(self, *, device: torch.device | str = "cpu") -> None:
        self.network: Any = backbones.lpips_vgg(torch.device(device))
        self.extract = partial(_lpips_features, self.network)

    def compare(self, predicted: list[Tensor], real: list[Tensor]) -> Tensor:
        layers = zip(self.network.lins, predicted, real, strict=True)
        terms = [lin((x - y).square_().mean((2, 3), keepdim=True)) for lin, x, y in layers]
        return torch.stack(terms).sum(0).flatten()

    def weights(self) -> dict[str, str]:
        return {self.name: backbones.weights_hash(self.network)}


@METRICS.register("lpips_alex")
class AlexLPIPS(LPIPS):
    """LPIPS v0.1 on AlexNet, whose weights come from a local file."""

    smallest = 32
    name = "lpips_alexnet"

    def __init__(
        self, *, device: torch.device | str = "cpu", weight_files: Sequence[Path] = ()
    ) -> None:
        self.network = backbones.lpips_alex(torch.device(device), weight_files)
        self.extract = partial(_lpips_features, self.network)


RESNET50 = "resnet50.tv_in1k"


@cache
def _stage_means(device: torch.device) -> tuple[Any, Extractor]:
    network = backbones.pretrained(RESNET50, features_only=True, out_indices=(1, 2, 3, 4))
    network = backbones.frozen_on(network, device)

    def extract(images: Tensor) -> list[Tensor]:
        # ASP's script rescales [0, 1] as if it were [-1, 1], and published figures depend on it.
        images = images.to(device, memory_format=torch.channels_last) / 510 + 0.5
        return [maps.mean((2, 3)) for maps in network(backbones.normalised(images, network))]

    return network, extract


@METRICS.register("phv")
class PHV(FeatureMetric):
    """Perceptual hash value as ASP computes it, averaged over ResNet-50's four stages.

    A stage's value is the share of its channels whose spatial means differ by more than 0.01.
    """

    higher_is_better = False
    stages: ClassVar[tuple[int, ...]] = (0, 1, 2, 3)

    def __init__(self, *, device: torch.device | str = "cpu") -> None:
        self.network, self.extract = _stage_means(torch.device(device))

    def compare(self, predicted: list[Tensor], real: list[Tensor]) -> Tensor:
        changed = [(predicted[stage] - real[stage]).abs() > 0.01 for stage in self.stages]
        return torch.stack([channels.float().mean(1) for channels in changed]).mean(0)

    def weights(self) -> dict[str, str]:
        return {RESNET50: backbones.weights_hash(self.network)}


for _stage in range(4):
    _members = {"stages": (_stage,), "__doc__": f"PHV at stage {_stage + 1} of ResNet-50 alone."}
    METRICS.register(f"phv_{_stage + 1}")(type(f"PHV{_stage + 1}", (PHV,), _members))
