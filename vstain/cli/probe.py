"""`vstain probe`."""

from pathlib import Path
from typing import Annotated

import typer

from vstain.cli.app import app
from vstain.cli.compare import TableFiles
from vstain.cli.evaluate import Device, Json, PatientPattern


@app.command()
def probe(
    data: Annotated[Path, typer.Argument(help="A data root, with the H&E and the real IHC.")],
    predicted: Annotated[
        list[str] | None,
        typer.Argument(help="Folders of stains or tested runs, each PATH or NAME=PATH."),
    ] = None,
    marker: Annotated[str | None, typer.Option(help="Such as HER2, ER, PR or Ki67.")] = None,
    labels: Annotated[
        Path | None, typer.Option(help="A table, or IHC4BC's label files. BCI needs none.")
    ] = None,
    encoder: Annotated[str, typer.Option(help="Any timm name, or uni2.")] = "dinov2-small",
    split: Annotated[str | None, typer.Option(help="Use only train, val or test.")] = None,
    folds: Annotated[int, typer.Option(min=2)] = 4,
    seed: Annotated[int, typer.Option(min=0, help="Of the folds.")] = 0,
    patient_pattern: PatientPattern = None,
    json: Json = None,
    out: TableFiles = None,
    device: Device = None,
) -> None:
    """Predict clinical labels from the features of H&E, real IHC and virtual stains."""
    from vstain.evaluation import probing
    from vstain.evaluation.formats import SUFFIXES
    from vstain.evaluation.outputs import check_output
    from vstain.files import write_json

    inputs = labels, data, data / "pairs.csv", data / "manifest.csv", data / "pairs.json"
    check_output(json, [".json"], *inputs)
    for path in out or ():
        check_output(path, SUFFIXES, *inputs)
    result = probing.probe(
        *(data, predicted or (), marker, labels),
        encoder=encoder,
        split=split,
        folds=folds,
        seed=seed,
        patient_pattern=patient_pattern,
        device=device,
    )
    table = probing.probe_table(result)
    for task in result["tasks"]:
        print(probing.probe_table(result, [task]), end="\n\n")
    print(*table.notes, sep="\n")
    if json:
        write_json(json, result)
    for path in out or ():
        table.write(path)
