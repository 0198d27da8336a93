"""A training set on disk, written so that it can be interrupted and resumed.

Work comes in units, such as one pair of tiles or one block of a slide. A hidden journal gets a line
for each finished unit. `pairs.json` is written last, and marks the set as finished.
"""

import hashlib
import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median_high
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from vstain.errors import VstainError
from vstain.files import atomic, write_json, write_text
from vstain.images import Pixels, write_image
from vstain.pairing.sheet import contact_sheet
from vstain.slide.tissue import Mask
from vstain.tables import write_table

FORMAT_VERSION = 1
_JOURNAL, _LOCK = ".journal.jsonl", ".lock"
_COLUMNS = ("name", "he", "ihc", "mask", "patient", "split", "label")
_FIGURES = ("quality", "shift", "valid", "slide", "x", "y")


@dataclass(frozen=True)
class Record:
    """One pair, kept or dropped. Paths are relative to the set, and empty if nothing is stored."""

    name: str
    patient: str = ""
    split: str = ""
    label: str = ""
    slide: str = ""
    x: int | None = None
    y: int | None = None
    quality: float | None = None
    shift: float | None = None
    valid: float | None = None
    reason: str = ""
    he: str = ""
    ihc: str = ""
    mask: str = ""


@dataclass(frozen=True)
class PairsReport:
    folder: Path
    kept: list[Record]
    dropped: list[Record]
    failed: dict[str, str]
    """The slide pairs that could not be used, each with its cause."""

    @property
    def reasons(self) -> dict[str, int]:
        return dict(Counter(record.reason for record in self.dropped))


def fingerprint(*parts: object) -> str:
    """Changes when any part does. A file stands for its place, size and time of change."""
    described = [
        (str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns)
        if isinstance(part, Path)
        else part
        for part in parts
    ]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:24]


@contextmanager
def open_store(folder: Path, job: str) -> Iterator["Store"]:
    """Claim an empty folder, or one that the same `job` has written to."""
    journal, header = folder / _JOURNAL, json.dumps({"format_version": FORMAT_VERSION, "job": job})
    folder.mkdir(parents=True, exist_ok=True)
    if journal.is_file():
        with journal.open(encoding="utf-8") as file:
            ours = file.readline().strip() == header
    else:
        ours = all(path.name.startswith(".") for path in folder.iterdir())
    if not ours:
        raise VstainError(
            f"{folder} holds other files, or a set made from other inputs or options. "
            "Choose a new or empty folder."
        )
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise VstainError(f"Another process is writing {folder}.") from None
    try:
        if not journal.exists():
            write_text(journal, header + "\n")
        yield Store(folder)
    finally:
        lock.release()


class Store:
    """`save` may be called from several threads; the rest from one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._units: dict[str, list[Record]] = {}
        self._wanted: dict[str, None] = {}
        self._files: set[str] = set()
        journal = folder / _JOURNAL
        whole, _, torn = journal.read_text(encoding="utf-8").rpartition("\n")
        if torn:
            write_text(journal, whole + "\n")
        for line in whole.split("\n")[1:]:
            unit, records = json.loads(line)
            self._remember(unit, [Record(**record) for record in records])

    def needs(self, unit: str) -> bool:
        """Count a unit as part of the set, and say whether it is still to be made."""
        self._wanted[unit] = None
        if unit in self._units and all(
            (self.folder / name).is_file() for name in _files(self._units[unit])
        ):
            return False
        (self.folder / "pairs.json").unlink(missing_ok=True)
        return True

    def forget(self, units: Iterable[str]) -> None:
        for unit in units:
            self._wanted.pop(unit, None)

    def save(self, record: Record, he: Pixels | Path, ihc: Pixels, valid: Mask) -> Record:
        """Write a pair's images. An H&E file is copied as it is."""
        suffix = he.suffix.lower() if isinstance(he, Path) else ".png"
        record = replace(
            record,
            he=f"he/{record.name}{suffix}",
            ihc=f"ihc/{record.name}.png",
            mask=f"mask/{record.name}.png",
        )
        if isinstance(he, Path):
            with atomic(self.folder / record.he) as partial:
                shutil.copyfile(he, partial)
        else:
            write_image(self.folder / record.he, he)
        write_image(self.folder / record.ihc, ihc)
        write_image(self.folder / record.mask, valid.astype(np.uint8) * np.uint8(255))
        return record

    def commit(self, unit: str, records: Sequence[Record]) -> None:
        with (self.folder / _JOURNAL).open("a", encoding="utf-8", newline="") as file:
            file.write(json.dumps([unit, [asdict(record) for record in records]]) + "\n")
        self._remember(unit, list(records))

    def _remember(self, unit: str, records: list[Record]) -> None:
        self._units[unit] = records
        self._files.update(_files(records))

    def finish(self, facts: dict[str, Any], failed: dict[str, str], keep_all: bool) -> PairsReport:
        """Write the tables, the contact sheet and, last, `pairs.json` with `facts` in it."""
        (self.folder / "pairs.json").unlink(missing_ok=True)
        records = [record for unit in self._wanted for record in self._units[unit]]
        for name in self._files - set(_files(records)):
            (self.folder / name).unlink(missing_ok=True)
        records = records if keep_all else _without_outliers(records)
        kept = [record for record in records if not record.reason]
        report = PairsReport(self.folder, kept, [one for one in records if one.reason], failed)
        self._table("dropped.csv", ("name", "reason", "patient", *_FIGURES), report.dropped)
        if not kept:
            causes = [f"{count} {reason}" for reason, count in report.reasons.items()]
            raise VstainError(
                "No pair is fit for training: "
                f"{'; '.join([*causes, *failed.values()]) or 'no tissue was found'}"
            )
        self._table("manifest.csv", _COLUMNS + _FIGURES, kept)
        ranked = sorted(kept, key=lambda record: record.quality or 0)
        shown = [
            ranked[i] for i in np.unique(np.linspace(0, len(kept) - 1, 24).round().astype(int))
        ]
        contact_sheet(
            self.folder / "contact_sheet.png",
            [
                (f"{one.quality:.2f}  {one.name}", self.folder / one.he, self.folder / one.ihc)
                for one in shown
            ],
        )
        counts = {"pairs": len(kept), "dropped": report.reasons, "failed": sorted(failed)}
        write_json(self.folder / "pairs.json", {"format_version": FORMAT_VERSION} | facts | counts)
        return report

    def _table(self, name: str, columns: Sequence[str], records: list[Record]) -> None:
        rows = ([getattr(record, column) for column in columns] for record in records)
        write_table(self.folder / name, columns, rows)


def _files(records: Iterable[Record]) -> list[str]:
    return [name for one in records for name in (one.he, one.ihc, one.mask) if name]


def _without_outliers(records: list[Record]) -> list[Record]:
    """Mark the pairs that match no better than chance, where their fellows match well.

    Serial sections of uniform tissue often share nothing that can be measured, so a low quality
    alone is no fault.
    """
    groups = defaultdict(list)
    for record in records:
        if not record.reason:
            groups[record.slide].append(record.quality or 0)
    typical = {slide: median_high(qualities) for slide, qualities in groups.items()}
    return [
        replace(one, reason="mismatched: no common structure")
        if not one.reason and typical[one.slide] > 0.35 and (one.quality or 0) < 0.12
        else one
        for one in records
    ]
