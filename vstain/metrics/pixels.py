"""PSNR and SSIM, computed per image from the 8-bit values."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from vstain.errors import VstainError
from vstain.metrics.base import Metric, WindowMetric
from vstain.registries import METRICS

_STRIP = 2**16
"""Values in a strip. Its temporaries stay in the processor's cache."""


def _strips(predicted: Tensor, real: Tensor, overlap: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Two (3, H, W) images in float32 pieces that share `overlap` rows."""
    if real.device.type != "cpu" or real.numel() <= _STRIP:
        yield predicted.float(), real.float()
        return
    height, width = real.shape[1:]
    step = max(_STRIP // width, 4 * overlap, 1)
    for first, second in zip(predicted, real, strict=True):
        for top in range(0, height - overlap, step):
            rows = slice(top, top + step + overlap)
            yield first[None, rows].float(), second[None, rows].float()


@METRICS.register("psnr")
class PSNR(Metric):
    """Peak signal-to-noise ratio in dB, as scikit-image's, capped at 100 for identical images."""

    higher_is_better = pointwise = True

    def measure(self, predicted: Tensor, real: Tensor) -> Tensor:
        errors = [
            torch.stack([x.sub_(y).square_().sum() for x, y in _strips(*pair, 0)]).sum()
            for pair in zip(predicted, real, strict=True)
        ]
        return (10 * torch.log10(255**2 * real[0].numel() / torch.stack(errors))).clamp(max=100)


class _Structural(WindowMetric):
    """Wang et al. 2004, eq. 13, averaged over channels and over the windows inside the image.

    With s = x + y and d = x - y, both factors have the form (s - d + c) / (s + d + c), in squared
    means and in variances. That takes four filtered maps and not five.
    """

    higher_is_better = True
    total: ClassVar[float]
    """The sum of the window's weights."""
    correction: ClassVar[float]
    """Turns the window's variance into the estimate that the convention uses."""

    @abstractmethod
    def filter(self, maps: Tensor, dim: int) -> Tensor:
        """Weighted sums along one axis, without padding."""

    def measure(self, predicted: Tensor, real: Tensor, mask: Tensor | None = None) -> Tensor:
        height, width = real.shape[2:]
        if min(height, width) < self.smallest:
            raise VstainError(f"SSIM needs {self.smallest} px a side, got {width}x{height}.")
        margin = self.smallest - 1
        # One colour that is expanded to an image, like the flat control, needs half the filtering.
        moments = self._flat_moments if predicted.stride()[2:] == (0, 0) else self._moments

        def maps(pair: tuple[Tensor, Tensor]) -> Iterator[Tensor]:
            return (self._map(*moments(x, y)) for x, y in _strips(*pair, margin))

        pairs = zip(predicted, real, strict=True)
        if mask is None:
            sums = [torch.stack([strip.sum() for strip in maps(pair)]).sum() for pair in pairs]
            return torch.stack(sums) / (3 * (height - margin) * (width - margin))
        means = []
        for pair, hidden in zip(pairs, (~mask).expand_as(real), strict=True):
            whole = (
                self.filter(self.filter(strip, -2), -1) == 0
                for strip, _ in _strips(hidden, hidden, margin)
            )
            kept = [strip[valid] for strip, valid in zip(maps(pair), whole, strict=True)]
            means.append(torch.cat(kept).mean())
        return torch.stack(means)

    def _windows(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Window sums and scatters of the first half of `maps`. The second half is scratch."""
        values, squares = maps.chunk(2)
        torch.square(values, out=squares)
        sums, scatters = self.filter(self.filter(maps, -2), -1).chunk(2)
        return sums, scatters.addcmul_(sums, sums, value=-1 / self.total)

    def _moments(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        """The window sums of s and d, and their scatters."""
        maps = y.new_empty(4, *y.shape)
        # Centring keeps float32's rounding out of the variance of bright, flat glass.
        centre = torch.add(x, y, out=maps[0]).mean().round()
        maps[0] -= centre
        torch.sub(x, y, out=maps[1])
        sums, scatters = self._windows(maps)
        return sums[0].add_(centre * self.total), sums[1], *scatters

    def _flat_moments(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        maps, colour = y.new_empty(2, *y.shape), x[:, :1, :1]
        torch.sub(y, colour, out=maps[0])
        (sums,), (scatter,) = self._windows(maps)
        return sums + 2 * self.total * colour, sums, scatter.clone(), scatter

    def _map(self, s: Tensor, d: Tensor, scatter_s: Tensor, scatter_d: Tensor) -> Tensor:
        s.square_().add_(2 * (0.01 * 255 * self.total) ** 2)
        d.square_()
        scatter_s += 2 * (0.03 * 255) ** 2 * self.total / self.correction
        above = (s - d).mul_(scatter_s - scatter_d)
        return above.div_(s.add_(d).mul_(scatter_s.add_(scatter_d)))


@METRICS.register("ssim")
class SSIM(_Structural):
    """Structural similarity with scikit-image's defaults: a uniform 7x7 window on RGB."""

    smallest, total, correction = 7, 49, 49 / 48

    def filter(self, maps: Tensor, dim: int) -> Tensor:
        size = maps.shape[dim] - 6
        twos = maps.narrow(dim, 0, size + 4) + maps.narrow(dim, 1, size + 4)
        sevens = twos.narrow(dim, 0, size) + twos.narrow(dim, 2, size)
        return sevens.add_(twos.narrow(dim, 4, size)).add_(maps.narrow(dim, 6, size))


@METRICS.register("ssim_gaussian")
class GaussianSSIM(_Structural):
    """Structural similarity as Wang et al. defined it: an 11x11 Gaussian window, sigma 1.5."""

    smallest, total, correction = 11, 1, 1
    _taps = (-torch.arange(-5, 6).double().square() / (2 * 1.5**2)).softmax(0).tolist()

    def filter(self, maps: Tensor, dim: int) -> Tensor:
        size = maps.shape[dim] - 10
        sums = maps.narrow(dim, 0, size) * self._taps[0]
        for start in range(1, 11):
            sums.add_(maps.narrow(dim, start, size), alpha=self._taps[start])
        return sums
