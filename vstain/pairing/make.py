"""`make_pairs`: from tiles or slides to a training set."""

from dataclasses import replace
from pathlib import Path

from vstain.align.folder import fingerprint
from vstain.data.pairs import PairSet
from vstain.errors import VstainError
from vstain.files import PathLike
from vstain.pairing.slides import Cut, add_slides
from vstain.pairing.sources import slide_table, tile_set, two_slides, with_patients
from vstain.pairing.store import PairsReport, open_store
from vstain.pairing.tiles import LARGEST, add_tiles
from vstain.slide.reader import check_mpp

_MPP, _TILE = 0.5, 512
_TABLES = (".csv", ".tsv", ".txt")


def make_pairs(
    *sources: PathLike,
    out: PathLike,
    mpp: float | None = None,
    tile: int | None = None,
    he_mpp: float | None = None,
    ihc_mpp: float | None = None,
    marker: str | None = None,
    patient: str | None = None,
    patient_pattern: str | None = None,
    keep_all: bool = False,
) -> PairsReport:
    """Register each IHC onto its H&E, and write a set that `vstain train` reads.

    `sources` are two slides, two folders of tiles, a CSV of slides, or a data set's folder. The
    options are those of `vstain pairs`. A table's bad slides are named in the report's `failed`.
    """
    paths, out = [Path(source) for source in sources], Path(out)
    _check(paths, out)
    for size in (mpp, he_mpp, ihc_mpp):
        check_mpp(size)
    where = [str(path.resolve()) for path in paths]
    if paths[0].is_dir():
        if (tile, he_mpp, ihc_mpp) != (None, None, None):
            raise VstainError(
                "--tile, --he-mpp and --ihc-mpp are for slides. Tiles keep their size."
            )
        found = tile_set(paths, marker)
        if mpp and found.mpp and mpp != found.mpp:
            raise VstainError(f"{paths[0]} is at {found.mpp} µm/px, and stays so. Leave out --mpp.")
        with open_store(out, fingerprint("tiles", *where)) as store:
            add_tiles(store, with_patients(found.pairs, patient, patient_pattern), keep_all)
            return store.finish(replace(found, mpp=mpp or found.mpp), {}, keep_all)
    cut = Cut(mpp or _MPP, _TILE if tile is None else tile, keep_all)
    if not 64 <= cut.tile <= LARGEST:
        raise VstainError(f"--tile is from 64 to {LARGEST} px, not {tile}.")
    if len(paths) == 1:
        slides = slide_table(paths[0], he_mpp, ihc_mpp)
    else:
        slides = [two_slides(paths[0], paths[1], he_mpp, ihc_mpp, mpp)]
    pairs = with_patients([slide.pair for slide in slides], patient, patient_pattern)
    slides = [replace(slide, pair=pair) for slide, pair in zip(slides, pairs, strict=True)]
    with open_store(out, fingerprint("slides", *where, cut.mpp, cut.tile)) as store:
        failed = add_slides(store, slides, cut)
        return store.finish(PairSet([], marker=marker, mpp=cut.mpp), failed, keep_all)


def _check(paths: list[Path], out: Path) -> None:
    for path in paths:
        if not path.exists():
            raise VstainError(f"{path} does not exist.")
        if out.resolve().is_relative_to(path.resolve()):
            raise VstainError(f"{out} is, or is inside, the input {path}. Choose another folder.")
    if len(paths) not in (1, 2) or paths[0].is_dir() != paths[-1].is_dir():
        raise VstainError("Give two slides, two folders of tiles, a table of slides or a data set.")
    if len(paths) == 1 and paths[0].is_file() and paths[0].suffix.lower() not in _TABLES:
        raise VstainError(f"{paths[0]} is not a CSV table. Give HE IHC OUT_DIR for two slides.")
