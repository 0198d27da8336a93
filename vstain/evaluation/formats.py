"""One table as text for a terminal, Markdown, CSV or LaTeX. Users' names stay text in each."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from vstain.errors import VstainError
from vstain.files import PathLike, write_text
from vstain.tables import write_table

SUFFIXES = ".md", ".csv", ".tex"
_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
}


@dataclass(frozen=True)
class Cell:
    """A figure with its standard deviation or its interval."""

    value: float | None
    sd: float | None = None
    interval: Sequence[float] | None = None
    best: bool = False
    signed: bool = False

    def __str__(self) -> str:
        if self.value is None:
            return "n/a"
        scale = max(map(abs, [self.value, *(self.interval or ())]))
        style = f"{'+' * self.signed}.{2 if scale >= 5 else 4}f"
        text = f"{self.value:{style}}" + ("" if self.sd is None else f" ± {self.sd:{style}}")
        return text + (" [{0:{2}}, {1:{2}}]".format(*self.interval, style) if self.interval else "")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str | Cell]]
    notes: list[str] = field(default_factory=list)

    def _texts(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        def text(cell: str | Cell) -> str:
            plain = escape(re.sub(r"[\x00-\x1f\x7f]", " ", str(cell)))
            return bold % plain if isinstance(cell, Cell) and cell.best else plain

        return [list(map(text, self.header)), *(list(map(text, row)) for row in self.rows)]

    def __str__(self) -> str:
        rows = self._texts(str, "%s")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", *self.notes]).rstrip()

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"[\\`*_|<>&~$]|(?<=\])\(", r"\\\g<0>", text)

        rows = self._texts(escape, "**%s**")
        rows.insert(1, ["---"] * len(self.header))
        lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([lines, *map(escape, self.notes)]) + "\n"

    def latex(self) -> str:
        rows = self._texts(lambda text: text.translate(str.maketrans(_LATEX)), r"\textbf{%s}")
        # At the start of a row, a bracket or a star would belong to the command before it.
        head, *body = (re.sub(r"^(?= *[\[*])", "{}", " & ".join(row)) + r" \\" for row in rows)
        lines = [
            *(
                f"% {' '.join(note.split())}"
                for note in ("Needs the booktabs package.", *self.notes)
            ),
            rf"\begin{{tabular}}{{l{'c' * (len(self.header) - 1)}}}",
            *(r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"),
        ]
        return "\n".join(lines) + "\n"

    def _numbers(self) -> dict[str, list[object]]:
        """Columns for a spreadsheet: standard deviations and intervals get their own."""
        columns: dict[str, list[object]] = {}
        for title, cells in zip(self.header, zip(*self.rows, strict=True), strict=True):
            name = title.rstrip(" ↑↓")
            columns[name] = [cell.value if isinstance(cell, Cell) else cell for cell in cells]
            figures = [cell if isinstance(cell, Cell) else Cell(None) for cell in cells]
            spreads = [(cell.sd, *(cell.interval or (None, None))) for cell in figures]
            for suffix, values in zip(
                ("sd", "low", "high"), zip(*spreads, strict=True), strict=True
            ):
                if any(value is not None for value in values):
                    columns[f"{name}_{suffix}"] = list(values)
        return columns

    def write(self, path: PathLike) -> None:
        """Write Markdown, CSV or LaTeX, by the file's suffix."""
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in SUFFIXES:
            raise VstainError(f"{path}: end the name with one of {', '.join(SUFFIXES)}.")
        if suffix == ".csv":
            columns = self._numbers()
            write_table(path, list(columns), zip(*columns.values(), strict=True))
        else:
            write_text(path, self.markdown() if suffix == ".md" else self.latex())


def titled(metric: str, higher_is_better: bool) -> str:
    return f"{metric} {'↑' if higher_is_better else '↓'}"


def mean_and_sd(values: Sequence[float | None]) -> Cell:
    """Of the values that are defined."""
    defined = [value for value in values if value is not None]
    return Cell(fmean(defined) if defined else None, stdev(defined) if len(defined) > 1 else None)
