"""The contract of a metric."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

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


def measure_all(
    metrics: Mapping[str, Metric], candidates: Mapping[str, Tensor], real: Tensor
) -> dict[tuple[str, str], Tensor]:
    """Rows by (candidate, metric). Metrics with the same extractor run it once on each batch."""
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
