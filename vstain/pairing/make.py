"""`make_pairs`: from tiles or slides to a training set."""

import re
from dataclasses import replace
from pathlib import Path

from vstain.data.pairs import Pair, PairSet
from vstain.errors import VstainError
from vstain.files import PathLike
from vstain.images import match_folders
from vstain.pairing.store import PairsReport, fingerprint, open_store
from vstain.pairing.tiles import add_tiles
from vstain.slide.reader import check_mpp


def make_pairs(
    he: PathLike,
    ihc: PathLike,
    out: PathLike,
    *,
    mpp: float | None = None,
    marker: str | None = None,
    patient_pattern: str | None = None,
    keep_all: bool = False,
) -> PairsReport:
    """Register each IHC onto its H&E, and write a set that `vstain train` reads."""
    check_mpp(mpp)
    sources = Path(he), Path(ihc)
    tiles = PairSet([Pair(name, *files) for name, files in match_folders(*sources).items()])
    pairs = [replace(pair, patient=_patient(pair, patient_pattern)) for pair in tiles.pairs]
    job = fingerprint(*(str(path.resolve()) for path in sources), keep_all)
    with open_store(Path(out), job) as store:
        add_tiles(store, pairs, keep_all)
        return store.finish({"mpp": mpp, "marker": marker}, {}, keep_all)


def _patient(pair: Pair, pattern: str | None) -> str | None:
    if pattern is None:
        return pair.patient
    try:
        found = re.search(pattern, pair.name)
    except re.error as error:
        raise VstainError(f"--patient-pattern is not a regular expression: {error}.") from error
    if not (found and (patient := found[min(1, found.re.groups)])):
        raise VstainError(f"--patient-pattern {pattern!r} finds no patient in {pair.name!r}.")
    return patient
