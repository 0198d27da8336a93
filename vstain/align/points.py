"""Tables of points, with an X and a Y column among any others."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vstain.align.transform import Floats
from vstain.errors import VstainError
from vstain.tables import Row, read_table, write_table


@dataclass(frozen=True)
class Points:
    rows: list[Row]
    places: Floats
    """(N, 2), in pixels."""

    def write(self, path: Path, places: Floats) -> None:
        """The same rows at other places."""
        columns = list(self.rows[0].titles.values())
        moved = (
            list({**row.cells, "x": x, "y": y}.values())
            for row, (x, y) in zip(self.rows, places.round(2).tolist(), strict=True)
        )
        write_table(path, columns, moved)


def read_points(path: Path) -> Points:
    rows = read_table(path, ("x", "y"))
    if not rows:
        raise VstainError(f"{path} lists no points.")
    return Points(rows, np.array([[number(row, axis) for axis in "xy"] for row in rows]))


def number(row: Row, column: str) -> float:
    """A cell as a number, with a decimal point or comma."""
    text = row.cells[column]
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise VstainError(
            f"{row.where}: {text!r} may have a decimal comma or a thousands separator. "
            "Write numbers like 1234.5."
        )
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise VstainError(f"{row.where}: {column} should be a number like 1234.5, not {text!r}.")
    return value
