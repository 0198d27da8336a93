"""Agreement in the amount and place of DAB, by each image's map of log10 optical density."""

import torch
from torch import Tensor

from vstain.colour import CUTS, dab_density
from vstain.metrics.base import FeatureMetric
from vstain.registries import METRICS


def dab_maps(images: Tensor) -> Tensor:
    """(B, H * W) DAB densities, each against its image's own white point."""
    pixels = images.permute(0, 2, 3, 1).cpu().numpy()
    return torch.stack([torch.from_numpy(dab_density(image)).flatten() for image in pixels])


def _pearson(x: Tensor, y: Tensor) -> Tensor:
    """Along the last axis. NaN where either side is constant."""
    varies = (x.amax(-1) > x.amin(-1)) & (y.amax(-1) > y.amin(-1))
    x, y = x - x.mean(-1, keepdim=True), y - y.mean(-1, keepdim=True)
    scale = (x.square().sum(-1) * y.square().sum(-1)).sqrt()
    return ((x * y).sum(-1) / scale).clamp(-1, 1).where(varies, torch.nan)


class DabMetric(FeatureMetric):
    pointwise = True
    extract = staticmethod(dab_maps)


@METRICS.register("dab_iod_error")
class IntegratedDensityError(DabMetric):
    """Absolute error of the integrated DAB density, divided by the number of pixels."""

    higher_is_better = False

    def compare(self, predicted: Tensor, real: Tensor) -> Tensor:
        return (predicted.mean(1) - real.mean(1)).abs()


@METRICS.register("dab_pearson")
class Correlation(DabMetric):
    """Pearson's r across images, of their integrated DAB density per pixel."""

    higher_is_better, per_image = True, False

    def amount(self, maps: Tensor) -> Tensor:
        return maps.mean(1)

    def compare(self, predicted: Tensor, real: Tensor) -> Tensor:
        return torch.stack([self.amount(predicted), self.amount(real)], dim=1)

    def summarise(self, rows: Tensor) -> float:
        return _pearson(*rows.cpu().double().T).item() if len(rows) > 2 else float("nan")


@METRICS.register("dab_pearson_top10")
class TopCorrelation(Correlation):
    """Pearson's r across images, of the mean DAB density of each one's darkest tenth."""

    def amount(self, maps: Tensor) -> Tensor:
        return maps.topk(max(1, maps.shape[1] // 10), sorted=False).values.mean(1)


@METRICS.register("dab_pearson_pixels")
class PixelCorrelation(DabMetric):
    """Pearson's r across the pixels of a pair's DAB maps, and 0 if either map is constant."""

    higher_is_better = True

    def compare(self, predicted: Tensor, real: Tensor) -> Tensor:
        return _pearson(predicted, real).nan_to_num(0)


@METRICS.register("dab_kl")
class Divergence(DabMetric):
    """KL(generated || real) in nats, of a pair's DAB histograms: 256 bins, each 0.01 wide."""

    higher_is_better = False

    def compare(self, predicted: Tensor, real: Tensor) -> Tensor:
        p, q = (
            torch.stack([row.clamp(max=2.555).histc(256, 0, 2.56) for row in maps]) / maps.shape[1]
            for maps in (predicted, real)
        )
        return (p * ((p + 1e-10) / (q + 1e-10)).log()).sum(1)


@METRICS.register("dab_kl_reverse")
class ReverseDivergence(Divergence):
    """KL(real || generated), of the histograms of `dab_kl`."""

    def compare(self, predicted: Tensor, real: Tensor) -> Tensor:
        return super().compare(real, predicted)


@METRICS.register("dab_dice")
class MaskDice(DabMetric):
    """Dice overlap of the pixels with a DAB density of 0.2 or more, and 1 if neither has any."""

    higher_is_better = True

    def compare(self, predicted: Tensor, real: Tensor) -> Tensor:
        ours, theirs = predicted >= CUTS[0], real >= CUTS[0]
        return (2 * (ours & theirs).sum(1) / (ours.sum(1) + theirs.sum(1))).nan_to_num(1)
