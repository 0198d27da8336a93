"""`vstain pairs`."""

from pathlib import Path
from typing import Annotated

import typer

from vstain.cli.app import app


@app.command()
def pairs(
    he: Path,
    ihc: Path,
    out: Path,
    patient_pattern: Annotated[
        str | None, typer.Option(help="Finds the patient in a name.")
    ] = None,
) -> None:
    """Register H&E and IHC, and write a training set."""
    from vstain.pairing.make import make_pairs

    report = make_pairs(he, ihc, out, patient_pattern=patient_pattern)
    print(f"{len(report.kept)} pairs in {out}; dropped: {report.reasons or 'none'}")
