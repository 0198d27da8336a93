"""`vstain pairs`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vstain.cli.app import app
from vstain.errors import VstainError


@app.command()
def pairs(
    paths: Annotated[list[Path], Argument(metavar="HE IHC OUT_DIR | SOURCE OUT_DIR")],
    mpp: Annotated[
        float | None,
        Option(help="The set's µm per pixel. Slides are cut at it (default 0.5); tiles have it."),
    ] = None,
    tile: Annotated[int | None, Option(help="The side of tiles cut from slides [512].")] = None,
    he_mpp: Annotated[float | None, Option(help="Override the H&E slide's µm per pixel.")] = None,
    ihc_mpp: Annotated[float | None, Option(help="Override the IHC slide's µm per pixel.")] = None,
    marker: Annotated[str | None, Option(help="The IHC's marker, such as HER2.")] = None,
    patient: Annotated[str | None, Option(help="The patient of all these pairs.")] = None,
    patient_pattern: Annotated[
        str | None, Option(help="A regular expression that finds the patient in each H&E's name.")
    ] = None,
    keep_all: Annotated[
        bool, Option("--keep-all", help="Keep blank, blurred, inked and mismatched pairs.")
    ] = False,
) -> None:
    """Register IHC onto H&E, and write a training set.

    HE and IHC are two slides, or two folders of tiles with matching names. SOURCE is a CSV of
    slides with the columns he and ihc, or the folder of a data set that `vstain train` reads.
    Run the same command again to go on after an interruption.
    """
    if len(paths) not in (2, 3):
        raise VstainError("Give HE IHC OUT_DIR, or a table of slides or a data set and OUT_DIR.")
    from vstain.hardware import keep_freed_memory
    from vstain.pairing.make import make_pairs

    keep_freed_memory()
    report = make_pairs(
        *paths[:-1],
        out=paths[-1],
        mpp=mpp,
        tile=tile,
        he_mpp=he_mpp,
        ihc_mpp=ihc_mpp,
        marker=marker,
        patient=patient,
        patient_pattern=patient_pattern,
        keep_all=keep_all,
    )
    print(f"{len(report.kept)} pairs in {report.folder}. See contact_sheet.png there.")
    for reason, count in report.reasons.items():
        print(f"Dropped {count}, listed in dropped.csv: {reason}")
    if report.failed:
        causes = (f"{name}: {cause}" for name, cause in report.failed.items())
        raise VstainError("\n".join(["These slides are not in the set:", *causes]))
