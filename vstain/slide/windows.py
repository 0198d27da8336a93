"""Covering the tissue in a block with rectangles, so that the network sees little glass."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from vstain.slide.tissue import Mask

Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""


def rectangles(needed: Mask, halo: float, call: float, x: int = 0, y: int = 0) -> Iterator[Box]:
    """Boxes that do not overlap and that cover `needed`, whose corner is at `x`, `y`.

    A box costs its area with a `halo` all round, plus `call`. It is trimmed, and then cut in two
    for as long as a cut lowers the cost.
    """
    rows, columns = np.flatnonzero(needed.any(axis=1)), np.flatnonzero(needed.any(axis=0))
    if not rows.size:
        return
    needed = needed[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    x, y = x + int(columns[0]), y + int(rows[0])
    tall, wide = needed.shape
    (across, row), (down, column) = _best_cut(needed, halo), _best_cut(needed.T, halo)
    if min(across, down) + call >= (tall + 2 * halo) * (wide + 2 * halo):
        yield x, y, x + wide, y + tall
    elif across <= down:
        yield from rectangles(needed[:row], halo, call, x, y)
        yield from rectangles(needed[row:], halo, call, x, y + row)
    else:
        yield from rectangles(needed[:, :column], halo, call, x, y)
        yield from rectangles(needed[:, column:], halo, call, x + column, y)


def _best_cut(needed: Mask, halo: float) -> tuple[float, int]:
    """The least area of two trimmed parts, one above the other, and the lower one's first row."""
    if len(needed) < 2:
        return np.inf, 0
    areas = _areas(needed, halo)[:-1] + _areas(needed[::-1], halo)[-2::-1]
    return float(areas.min()), int(areas.argmin()) + 1


def _areas(needed: Mask, halo: float) -> NDArray[np.float64]:
    """The area of the trimmed box round the first row, the first two rows, and so on."""
    tall, wide = needed.shape
    used = needed.any(axis=1)
    left = np.minimum.accumulate(np.where(used, needed.argmax(axis=1), wide))
    right = np.maximum.accumulate(np.where(used, wide - needed[:, ::-1].argmax(axis=1), 0))
    bottom = np.maximum.accumulate(np.where(used, np.arange(1, tall + 1), 0))
    return (right - left + 2 * halo) * (bottom + 2 * halo)
