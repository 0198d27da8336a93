"""The default nucleus detector. It has no weights, and its sizes are in micrometres.

Nuclei are the scale-space maxima of the Hessian's determinant (Lindeberg 1998) in a map of nuclear
stain. Each outline follows the steepest fall of that map along rays from the centre.
"""

from collections.abc import Iterable
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy import ndimage
from scipy.spatial import KDTree

from vstain.clinical.nuclei import RAYS, Nuclei, Stain, along_rays, sample
from vstain.colour import H_DAB, H_EOSIN, Floats, optical_density, white_point
from vstain.images import Pixels, resize
from vstain.options import Options

WORKING_MPP = 0.5
_TYPICAL_DIAMETER = 6.5
"""Of a nucleus in section, in µm. It stands in for a missing pixel size."""
_DAB_WEIGHT = 0.3
"""DAB is several times denser than a counterstain, and at full weight hides pale neighbours."""
_KNEE = 0.6
"""The density above which the map is compressed."""


class Blobs(Options):
    """Finds nuclei as round blobs of haematoxylin or DAB."""

    min_diameter: float = Field(default=5.0, ge=2, le=40)
    """The smallest blob filter, in µm. A smaller nucleus is found if it is dark enough."""
    max_diameter: float = Field(default=15.0, ge=2, le=40)
    contrast: float = Field(default=0.03, gt=0)
    """The optical density by which a nucleus must exceed its surroundings in IHC."""
    he_contrast: float = Field(default=0.07, gt=0)
    """The same in H&E, where cytoplasm and fibres take up haematoxylin too."""
    min_width: float = Field(default=3.5, ge=0, le=20)
    """Anything narrower, in µm, is a fibre or a speck unless its density exceeds `dark`."""
    dark: float = Field(default=0.3, ge=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_diameter > self.max_diameter:
            raise ValueError("min_diameter must not exceed max_diameter.")
        return self

    def __call__(self, pixels: Pixels, mpp: float, white: Floats, stain: Stain = "ihc") -> Nuclei:
        height, width = (max(1, round(side * mpp / WORKING_MPP)) for side in pixels.shape[:2])
        signal = self._signal(optical_density(resize(pixels, height, width), white), stain)
        steps = 1 + round(np.log(self.max_diameter / self.min_diameter) / np.log(1.32))
        radii = np.geomspace(self.min_diameter, self.max_diameter, steps) / 2 / WORKING_MPP
        floor = self.he_contrast if stain == "he" else self.contrast
        centres, scales, _ = _maxima(signal, radii, floor)
        nuclei = Nuclei(centres, _outline(signal, centres, radii[scales]))
        kept = nuclei[_distinct(nuclei, radii[scales])]
        return kept.moved(np.array([pixels.shape[1] / width, pixels.shape[0] / height]))

    def _signal(self, density: Floats, stain: Stain) -> Floats:
        width = round(self.min_width / WORKING_MPP) | 1
        signal = (density @ (H_EOSIN if stain == "he" else H_DAB)[:, 0]).clip(0)
        dab = _DAB_WEIGHT * (density @ H_DAB[:, 1]).clip(0) * (stain == "ihc")
        signal += dab
        wide = ndimage.grey_opening(signal, width)
        # A small nucleus with weak DAB and no counterstain is neither wide nor dark.
        brown = 0.6 * ndimage.grey_opening(dab, max(1, width - 2))
        signal = np.maximum(np.maximum(wide, brown), signal - self.dark)
        return _KNEE * np.log1p(signal / _KNEE)


def _maxima(signal: Floats, radii: Floats, floor: float) -> tuple[Floats, NDArray[Any], Floats]:
    """Centres, indexes into `radii` and contrasts of the blobs, strongest first."""
    framed = np.zeros((len(radii) + 2, signal.shape[0] + 2, signal.shape[1] + 2), np.float32)
    responses = framed[1:-1, 1:-1, 1:-1]
    blurred, variance = signal, 0.0
    for response, wanted in zip(responses, np.square(radii) / 2, strict=True):
        blurred = ndimage.gaussian_filter(blurred, np.sqrt(wanted - variance), truncate=3.5)
        variance = float(wanted)
        padded = np.pad(blurred, 1, "edge")
        xx, yy = np.diff(padded[1:-1], 2, axis=1), np.diff(padded[:, 1:-1], 2, axis=0)
        xy = (padded[2:, 2:] + padded[:-2, :-2] - padded[2:, :-2] - padded[:-2, 2:]) / 4
        # At its own radius, a disc's response is its contrast.
        response[:] = np.sqrt((xx * yy - xy * xy).clip(0)) * (xx < 0) * (variance * np.e)
    flat, strides = framed.ravel(), np.array(framed.strides) // framed.itemsize
    peaks = np.flatnonzero(flat > floor)
    # The nearest neighbours come first, since they rule out the most.
    for offset in sorted(np.array(list(product((-1, 0, 1), repeat=3))) @ strides, key=abs)[1:]:
        peaks = peaks[flat[peaks] >= flat[peaks + offset]]
    scales, y, x = np.array(np.unravel_index(peaks, framed.shape)) - 1
    contrasts = responses[scales, y, x]
    order = np.argsort(-contrasts, kind="stable")
    return np.stack([x, y], axis=1)[order] + 0.5, scales[order], contrasts[order]


def _outline(signal: Floats, centres: Floats, radii: Floats) -> Floats:
    steps = np.linspace(0.4, 2.2, 19)
    points = along_rays(centres, radii[:, None, None] * steps)
    # On a log scale, a dark nucleus falls fastest at its rim and not around its darkest part.
    profiles = sample(ndimage.gaussian_filter(np.log1p(signal / 0.1), 1), points)
    # The prior keeps an outline from jumping to a darker neighbour's edge.
    falls = (profiles[..., :-2] - profiles[..., 2:]) * np.exp(-2 * np.log(steps[1:-1]) ** 2)
    edges = ndimage.median_filter(steps[1:-1][falls.argmax(axis=2)], (1, 5), mode="wrap")
    return ndimage.uniform_filter1d(edges, 3, mode="wrap") * radii[:, None]


def _distinct(nuclei: Nuclei, radii: Floats) -> NDArray[np.bool_]:
    """Drop each blob that lies in, holds or overlaps a stronger one."""
    pairs = KDTree(nuclei.centres).query_pairs(2.4 * radii.max(initial=0), output_type="ndarray")
    pairs = pairs[np.argsort(pairs[:, 0])]
    strong, weak = pairs.T
    x, y = (nuclei.centres[weak] - nuclei.centres[strong]).T
    ray = np.round(np.arctan2(y, x) / (2 * np.pi) * RAYS).astype(int)
    reach = np.maximum(nuclei.radii[strong, ray % RAYS], nuclei.radii[weak, ray - RAYS // 2])
    same = np.hypot(x, y) < np.maximum(1.1 * reach, 0.9 * (radii[strong] + radii[weak]))
    keep = np.ones(len(nuclei), bool)
    for first, second in pairs[same].tolist():
        if keep[first]:
            keep[second] = False
    return keep


def estimate_mpp(images: Iterable[Pixels]) -> float:
    """A rough pixel size for IHC images that have none, from the typical size of their nuclei."""
    radii = np.geomspace(2, 32, 13)
    votes = np.zeros(len(radii))
    for pixels in images:
        top, left = (max(0, side - 768) // 2 for side in pixels.shape[:2])
        density = optical_density(pixels[top : top + 768, left : left + 768], white_point(pixels))
        signal = _KNEE * np.log1p((density @ H_DAB).clip(0) @ (1, _DAB_WEIGHT) / _KNEE)
        _, scales, contrasts = _maxima(signal.astype(np.float32), radii, 0.05)
        votes += np.bincount(scales, np.square(contrasts) * radii[scales], len(radii))
    # The two ends collect what lies beyond them: grain, and whole nests of cells.
    radii, votes = radii[1:-1], votes[1:-1]
    if not votes.any():
        return WORKING_MPP
    median = np.interp(votes.sum() / 2, votes.cumsum() - votes / 2, radii)
    return round(float(_TYPICAL_DIAMETER / (2 * median)), 2)
