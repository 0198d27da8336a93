"""FID and KID: distances between the Inception features of two sets of images.

A row is the (2, 2048) features of a pair. The three kinds of features give different figures.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vstain import backbones
from vstain.metrics.base import Extractor, FeatureMetric
from vstain.registries import METRICS

IMAGENET = "inception_v3.tv_in1k"
_SIZE = 299, 299
_BLOCK = 1000


@cache
def _inception(kind: str, file: Path | None, device: torch.device) -> tuple[Any, Extractor]:
    if kind == "imagenet":
        network = backbones.pretrained(IMAGENET, num_classes=0)
    else:
        from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

        with torch.random.fork_rng(devices=[]):
            whole = FeatureExtractorInceptionV3("inception", ["2048"], str(file))
        layers = [layer for name, layer in whole.named_children() if name != "fc"]
        network = nn.Sequential(*layers, nn.Flatten())
    network = backbones.frozen_on(network, device)

    def extract(images: Tensor) -> Tensor:
        images = images.to(device).float()
        if kind == "imagenet":
            images = F.interpolate(images / 255, _SIZE, mode="bicubic", antialias=True)
            images = backbones.normalised(images.clamp(0, 1), network)
        elif kind == "pytorch":
            images = F.interpolate(images, _SIZE, mode="bilinear") / 127.5 - 1
        else:
            from torch_fidelity import interpolate_compat_tensorflow as tensorflow

            resize = tensorflow.interpolate_bilinear_2d_like_tensorflow1x
            images = resize(images, size=_SIZE, align_corners=False) / 128 - 1
        return network(images.contiguous(memory_format=torch.channels_last))

    return network, extract


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Heusel et al. 2017, eq. 6, for two (N, D) sets.

    If the covariances are A'A and B'B, the trace of their product's root is the sum of the singular
    values of AB'. That is exact with fewer images than features, where a matrix root is not.
    """
    means, factors = [], []
    for features in (first, second):
        means.append(features.mean(0, dtype=torch.float64))
        factor = torch.empty(0, features.shape[1], dtype=torch.float64)
        for block in features.split(4 * _BLOCK):
            factor = torch.cat([factor, (block - means[-1]) / (len(features) - 1) ** 0.5])
            if len(factor) > factor.shape[1]:
                factor = torch.linalg.qr(factor, mode="r").R
        factors.append(factor)
    traces = factors[0].square().sum() + factors[1].square().sum()
    shared = torch.linalg.svdvals(factors[0] @ factors[1].T).sum()
    return ((means[0] - means[1]).square().sum() + traces - 2 * shared).clamp(min=0).item()


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """Binkowski et al. 2018: unbiased squared MMD with a cubic kernel, for two (N, D) sets.

    Up to 1000 images it uses them all, and so is what the usual average over subsets estimates.
    Beyond that it averages over disjoint random blocks.
    """
    generator, count = torch.Generator().manual_seed(0), -(-len(first) // _BLOCK)
    blocks = (torch.randperm(len(first), generator=generator).tensor_split(count) for _ in range(2))
    total = 0.0
    for ours, theirs in zip(*blocks, strict=True):
        x, y = first[ours].double(), second[theirs].double()
        xx, yy, xy = ((a @ b.T / x.shape[1] + 1) ** 3 for a, b in ((x, x), (y, y), (x, y)))
        within = (xx + yy).fill_diagonal_(0).sum() / (len(x) * (len(x) - 1))
        total += (within - 2 * xy.mean()).item()
    return total / count


@METRICS.register("fid")
class FID(FeatureMetric):
    """Fréchet Inception distance as torch-fidelity computes it; the weights come from a file."""

    higher_is_better, per_image, distribution = False, False, True
    kind: ClassVar[str] = "tensorflow"
    distance = staticmethod(frechet_distance)

    def __init__(
        self, *, device: torch.device | str = "cpu", weight_files: Sequence[Path] = ()
    ) -> None:
        file = None if self.kind == "imagenet" else backbones.FID_INCEPTION.find(weight_files)
        self.network, self.extract = _inception(self.kind, file, torch.device(device))

    def compare(self, predicted: Tensor, real: Tensor) -> Tensor:
        return torch.stack([predicted, real], dim=1)

    def summarise(self, rows: Tensor) -> float:
        return self.distance(*rows.cpu().unbind(1)) if len(rows) > 1 else float("nan")

    def weights(self) -> dict[str, str]:
        name = IMAGENET if self.kind == "imagenet" else "inception-2015-12-05"
        return {name: backbones.weights_hash(self.network)}


@METRICS.register("fid_pytorch")
class PytorchFID(FID):
    """FID as pytorch-fid computes it: the weights of `fid`, with torch's resizing."""

    kind = "pytorch"


@METRICS.register("fid_imagenet")
class ImageNetFID(FID):
    """FID on torchvision's Inception from the Hub. It does not compare with published FIDs."""

    kind = "imagenet"


@METRICS.register("kid")
class KID(FID):
    """Kernel Inception distance, not scaled by 1000, on the features of `fid`."""

    distance = staticmethod(kernel_distance)


@METRICS.register("kid_pytorch")
class PytorchKID(KID):
    """KID on the features of `fid_pytorch`."""

    kind = "pytorch"


@METRICS.register("kid_imagenet")
class ImageNetKID(KID):
    """KID on the features of `fid_imagenet`."""

    kind = "imagenet"
