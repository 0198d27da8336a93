"""Covering the tissue in a block with rectangles, so that the network sees little glass."""

import numpy as np
from numpy.typing import NDArray

from vstain.slide.tissue import Mask

Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""


def rectangles(needed: Mask, halo: float, call: float, x: int = 0, y: int = 0) -> list[Box]:
    """Boxes that do not overlap and that cover `needed`, whose corner is at `x`, `y`.

    A box costs its area with a `halo` all round, plus `call`. It is trimmed, and then cut in two
    for as long as that lowers the cost.
    """
    rows, columns = np.flatnonzero(needed.any(axis=1)), np.flatnonzero(needed.any(axis=0))
    if not rows.size:
        return []
    needed = needed[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    x, y = x + int(columns[0]), y + int(rows[0])
    tall, wide = needed.shape
    whole = [(x, y, x + wide, y + tall)]

    def cost(boxes: list[Box]) -> float:
        return sum((x1 - x0 + 2 * halo) * (y1 - y0 + 2 * halo) + call for x0, y0, x1, y1 in boxes)

    def cut(flat: bool, at: int) -> list[Box]:
        first, second = np.split(needed, [at], axis=0 if flat else 1)
        corner = (x, y + at) if flat else (x + at, y)
        return rectangles(first, halo, call, x, y) + rectangles(second, halo, call, *corner)

    (across, row), (down, column) = _best_cut(needed, halo), _best_cut(needed.T, halo)
    if min(across, down) + 2 * call < cost(whole):
        return cut(True, row) if across <= down else cut(False, column)
    # Round a hole or a curve, the first cut gains nothing and only the later ones do.
    if needed.size - np.count_nonzero(needed) > 2 * halo * (min(tall, wide) + 2 * halo) + call:
        return min(whole, cut(tall >= wide, max(tall, wide) // 2), key=cost)
    return whole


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
