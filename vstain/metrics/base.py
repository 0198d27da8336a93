"""The contract of a metric."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

Extractor = Callable[[Tensor], Any]
"""From a uint8 (B, 3, H, W) batch to whatever a metric compares."""


class Metric(ABC):
    """Scores a set of images from one row of statistics per image.

    Rows can be gathered across batches, ranks and bootstrap samples. A metric with a network asks
    for the derived argument `device`.
    """

    higher_is_better: ClassVar[bool]
    per_image: ClassVar[bool] = True
    """Whether each row is one image's score, and the set's figure is their mean."""
    distribution: ClassVar[bool] = False
    """Whether it compares two sets' distributions. Its rows are (B, 2, D) features, and an image
    that is drawn twice biases it."""
    pointwise: ClassVar[bool] = False
    """Whether it ignores where pixels lie, so that it can be given a mask's valid ones alone."""
    smallest: ClassVar[int] = 1
    """The shortest image side that it can score."""
    most_pixels: ClassVar[int] = 8192**2
    """The largest image that it scores, for the sake of memory."""

    @abstractmethod
    def measure(self, predicted: Tensor, real: Tensor) -> Tensor:
        """Two uint8 (B, 3, H, W) batches to B rows: (B,) or (B, ...)."""

    def summarise(self, rows: Tensor) -> float:
        """The whole set's figure, or NaN where these rows do not define one."""
        return rows.cpu().double().mean().item()

    def weights(self) -> dict[str, str]:
        """The SHA-256 of each network that it uses, by name."""
        return {}


class FeatureMetric(Metric):
    """Compares features that are extracted from each image on its own, and so can be shared."""

    extract: Extractor

    @abstractmethod
    def compare(self, predicted: Any, real: Any) -> Tensor:
        """Two batches' features to B rows."""

    def measure(self, predicted: Tensor, real: Tensor) -> Tensor:
        return self.compare(self.extract(predicted), self.extract(real)).to(real.device)


class WindowMetric(Metric):
    """A mean over small windows, which can leave out those that touch a hidden pixel."""

    @abstractmethod
    def measure(self, predicted: Tensor, real: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is bool (B, 1, H, W), and true at valid pixels."""


def measure_all(
    metrics: Mapping[str, Metric],
    candidates: Mapping[str, Tensor],
    real: Tensor,
    mask: Tensor | None = None,
) -> dict[tuple[str, str], Tensor]:
    """Rows by (candidate, metric). Metrics with the same extractor run it once on each batch.

    `mask` is bool (B, 1, H, W). Pointwise and window metrics score only where it is true, and give
    NaN if that leaves them nothing. The others see the rest as white.
    """
    if mask is not None and not mask.all():
        return _measure_masked(metrics, candidates, real, mask)
    rows: dict[tuple[str, str], Tensor] = {}
    sharing: dict[Extractor, dict[str, FeatureMetric]] = {}
    for key, metric in metrics.items():
        if isinstance(metric, FeatureMetric):
            sharing.setdefault(metric.extract, {})[key] = metric
        else:
            rows |= {(name, key): metric.measure(batch, real) for name, batch in candidates.items()}
    for extract, group in sharing.items():
        reference = extract(real)
        for name, batch in candidates.items():
            features = extract(batch)
            rows |= {(name, key): each.compare(features, reference) for key, each in group.items()}
    return rows


def _measure_masked(
    metrics: Mapping[str, Metric], candidates: Mapping[str, Tensor], real: Tensor, mask: Tensor
) -> dict[tuple[str, str], Tensor]:
    windowed = {key: each for key, each in metrics.items() if isinstance(each, WindowMetric)}
    pointwise = {key: each for key, each in metrics.items() if each.pointwise}
    others = {key: each for key, each in metrics.items() if key not in {*windowed, *pointwise}}
    whitened = {name: batch.where(mask, 255) for name, batch in candidates.items()}
    rows = measure_all(others, whitened, real.where(mask, 255))
    for key, metric in windowed.items():
        rows |= {(name, key): metric.measure(b, real, mask) for name, b in candidates.items()}

    def valid_only(index: int) -> dict[tuple[str, str], Tensor]:
        """One image's rows, from its valid pixels as a (1, 3, N, 1) image."""
        some = bool(mask[index].any())
        keep = mask[index, 0] if some else ~mask[index, 0]
        ours = {name: batch[index][None, :, keep, None] for name, batch in candidates.items()}
        found = measure_all(pointwise, ours, real[index][None, :, keep, None])
        return found if some else {key: row * torch.nan for key, row in found.items()}

    images = [valid_only(index) for index in range(len(real))]
    return rows | {key: torch.cat([image[key] for image in images]) for key in images[0]}
