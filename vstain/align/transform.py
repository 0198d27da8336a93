"""A registration's result: where each point of the fixed image lies in the moving one.

Points are (x, y) in full-resolution pixels, from the image's top left corner, as in QuPath.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from vstain.errors import VstainError
from vstain.files import PathLike, check_format, read_json, write_json

FORMAT_VERSION = 1
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Transform:
    """`moving = matrix @ (fixed + displacement(fixed), 1)`. With no folds, it has an inverse."""

    matrix: Floats
    """(2, 3)."""
    nodes: Floats
    """(2, h, w): x and y displacements on an even grid: bilinear within it, constant beyond."""
    corners: Floats
    """(2, 2): the first node's (x, y), and the last one's."""

    def to_moving(self, points: ArrayLike) -> Floats:
        """(N, 2) points of the fixed image, in the moving image."""
        points = np.asarray(points, float)
        return self._affine(points + self._displacement(points))

    def to_fixed(self, points: ArrayLike) -> Floats:
        """(N, 2) points of the moving image, in the fixed image."""
        target = (np.asarray(points, float) - self.matrix[:, 2]) @ np.linalg.inv(
            self.matrix[:, :2]
        ).T
        found = target
        for _ in range(100):  # The strain is bounded, so this is a contraction.
            found, before = target - self._displacement(found), found
            if np.allclose(found, before, rtol=0, atol=1e-4):
                break
        return found

    def grid(self, xs: Floats, ys: Floats) -> Floats:
        """`to_moving` of every point of a grid, as (len(ys), len(xs), 2), much faster."""
        across, down = (
            (1 - np.abs(self._index(values, axis)[:, None] - np.arange(count))).clip(0)
            for axis, (values, count) in enumerate(
                zip((xs, ys), self.nodes.shape[:0:-1], strict=True)
            )
        )
        x, y = down @ self.nodes @ across.T
        return self._affine(np.stack([x + xs, y + ys[:, None]], axis=-1))

    @property
    def scale(self) -> float:
        """Moving pixels per fixed pixel."""
        return float(abs(np.linalg.det(self.matrix[:, :2])) ** 0.5)

    @property
    def mirrored(self) -> bool:
        return bool(np.linalg.det(self.matrix[:, :2]) < 0)

    @property
    def rotation(self) -> float:
        """Degrees clockwise that the moving image is turned, after any left-to-right mirroring."""
        (a, b), (c, d) = self.matrix[:, :2] * [-1 if self.mirrored else 1, 1]
        return float(np.degrees(np.arctan2(c - b, a + d)))

    def save(self, path: PathLike) -> None:
        arrays = {"matrix": self.matrix, "corners": self.corners, "nodes": self.nodes.round(3)}
        content = {name: array.tolist() for name, array in arrays.items()}
        write_json(Path(path), {"format_version": FORMAT_VERSION} | content)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        content = read_json(Path(path))
        check_format(content, FORMAT_VERSION, Path(path))
        try:
            matrix, nodes, corners = (
                np.array(content[name], float) for name in ("matrix", "nodes", "corners")
            )
            return cls(
                matrix.reshape(2, 3), nodes.reshape(2, *nodes.shape[-2:]), corners.reshape(2, 2)
            )
        except (KeyError, TypeError, ValueError) as error:
            raise VstainError(f"{path} is not a transform that `vstain register` wrote.") from error

    def _affine(self, points: Floats) -> Floats:
        return points @ self.matrix[:, :2].T + self.matrix[:, 2]

    def _index(self, values: Floats, axis: int) -> Floats:
        first, last = self.corners[:, axis]
        return ((values - first) / (last - first)).clip(0, 1) * (self.nodes.shape[2 - axis] - 1)

    def _displacement(self, points: Floats) -> Floats:
        where = [self._index(points[..., axis], axis) for axis in (1, 0)]
        planes = [
            ndimage.map_coordinates(one, where, order=1, mode="nearest") for one in self.nodes
        ]
        return np.stack(planes, axis=-1)
