"""From the pixels of an IHC image to its scored nuclei."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vstain.clinical.blobs import Blobs, estimate_mpp
from vstain.clinical.nuclei import Detector, Nuclei
from vstain.clinical.scores import clinical_scores, count_levels
from vstain.colour import CUTS, Floats, white_point
from vstain.images import Pixels

LEVEL_NAMES = ("Negative", "1+", "2+", "3+")
LEVEL_COLOURS = ((0, 90, 255), (255, 215, 0), (255, 130, 0), (230, 0, 0))


@dataclass(frozen=True)
class Cells:
    nuclei: Nuclei
    dab: Floats
    """Each nucleus's mean DAB optical density."""
    mpp: float
    white: Floats
    cuts: Sequence[float] = CUTS
    he_nuclei: int | None = None
    """How many nuclei the H&E of the same field has, if there is one."""

    def levels(self) -> NDArray[np.intp]:
        return np.digitize(self.dab, self.cuts)

    def scores(self) -> dict[str, Any]:
        return summarise(count_levels(self.dab, self.cuts), self.he_nuclei)


def summarise(levels: Sequence[int], he_nuclei: int | None = None) -> dict[str, Any]:
    """Counts and scores. Those that end in `_he` divide by the H&E count, as PAINT's eq. 12."""
    summary = {"nuclei": sum(levels), **clinical_scores(levels), "levels": list(levels)}
    if he_nuclei is not None:
        by_he = {"nuclei": he_nuclei, **clinical_scores(levels, he_nuclei)}
        summary |= {f"{key}_he": value for key, value in by_he.items()}
    return summary


def score_pixels(
    pixels: Pixels,
    mpp: float | None = None,
    he: Pixels | None = None,
    cuts: Sequence[float] = CUTS,
    detector: Detector | None = None,
) -> Cells:
    """Score a uint8 (H, W, 3) IHC image. `he` shows the same field, at any size."""
    detector, mpp, white = detector or Blobs(), mpp or estimate_mpp([pixels]), white_point(pixels)
    nuclei = detector(pixels, mpp, white, "ihc")
    he_nuclei = None
    if he is not None:
        he_nuclei = len(detector(he, mpp * len(pixels) / len(he), white_point(he), "he"))
    return Cells(nuclei, nuclei.dab(pixels, white), mpp, white, cuts, he_nuclei)
