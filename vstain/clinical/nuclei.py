"""Nuclei as star-shaped outlines, and the DAB in each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from vstain.colour import H_DAB, Floats, optical_density
from vstain.images import Pixels

RAYS = 24
_ANGLES = np.arange(RAYS) * 2 * np.pi / RAYS
DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).astype(np.float32)


def sample(image: NDArray[Any], points: Floats, order: int = 1) -> NDArray[Any]:
    """An (H, W) image at (..., 2) points, x then y, with the first pixel's centre at 0.5."""
    where = [points[..., 1] - 0.5, points[..., 0] - 0.5]
    return ndimage.map_coordinates(image, where, order=order, mode="nearest")


def along_rays(centres: Floats, distances: Floats) -> Floats:
    """(N, RAYS, K, 2) points at (N or 1, RAYS or 1, K) distances from (N, 2) centres."""
    return centres[:, None, None] + DIRECTIONS[:, None] * distances[..., None]


@dataclass(frozen=True)
class Nuclei:
    centres: Floats
    """(N, 2): x and y in pixels from the image's top left corner, as in QuPath."""
    radii: Floats
    """(N, RAYS): the distance to the outline in each of `DIRECTIONS`."""

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(self.centres[chosen], self.radii[chosen])

    def moved(self, scale: Any, offset: Any = 0) -> Self:
        """The same nuclei on a grid that is `scale` times finer and starts `offset` earlier."""
        centres, radii = self.centres * scale + offset, self.radii * np.mean(scale)
        return type(self)(centres.astype(np.float32), radii.astype(np.float32))

    def outlines(self) -> Floats:
        """(N, RAYS, 2) corners."""
        return along_rays(self.centres, self.radii[..., None])[:, :, 0]

    def areas(self) -> Floats:
        return np.pi * np.square(self.radii).mean(axis=1)

    def dab(self, pixels: Pixels, white: Floats) -> Floats:
        """The mean DAB density of each nucleus, short of its blurred rim."""
        density = optical_density(pixels, white) @ H_DAB[:, 1]
        rings = np.sqrt((np.arange(4) + 0.5) / 4)  # of equal area
        sectors = sample(density, along_rays(self.centres, self.radii[..., None] * rings))
        weights = np.square(self.radii)
        return ((sectors.mean(axis=2) * weights).sum(axis=1) / weights.sum(axis=1)).clip(0)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        centres = [np.empty((0, 2), np.float32), *(part.centres for part in parts)]
        radii = [np.empty((0, RAYS), np.float32), *(part.radii for part in parts)]
        return cls(np.concatenate(centres), np.concatenate(radii))

    @classmethod
    def from_labels(cls, labels: NDArray[np.integer[Any]]) -> Self:
        """From a segmenter's (H, W) image, with 0 for background and a number for each nucleus."""
        parts = []
        for number, box in enumerate(ndimage.find_objects(labels), start=1):
            if box is not None:
                mask = np.pad(labels[box] == number, 1)
                centre = np.argwhere(mask).mean(axis=0)[None, ::-1] + 0.5
                steps = np.arange(0.25, max(mask.shape), 0.5)[None, None]
                radii = sample(mask, along_rays(centre, steps), order=0).sum(axis=2).clip(1) / 2
                parts.append(cls(centre, radii).moved(1, (box[1].start - 1, box[0].start - 1)))
        return cls.joined(parts)


Stain = Literal["ihc", "he"]
Detector = Callable[[Pixels, float, Floats, Stain], Nuclei]
"""Finds the nuclei, given pixels, their size in µm, the colour of glass and the kind of stain."""
