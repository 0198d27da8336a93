"""The contract of a metric."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor


class Metric(ABC):
    """Scores a set of images from one row of statistics per image.

    Rows can be gathered across batches, ranks and bootstrap samples. A metric with a network asks
    for the derived argument `device`.
    """

    higher_is_better: ClassVar[bool]

    @abstractmethod
    def measure(self, predicted: Tensor, real: Tensor) -> Tensor:
        """Two uint8 (B, 3, H, W) batches to B rows: (B,) or (B, ...)."""

    def summarise(self, rows: Tensor) -> float:
        """The whole set's figure."""
        return rows.double().mean().item()
