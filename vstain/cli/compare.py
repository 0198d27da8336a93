"""`vstain compare`."""

from pathlib import Path
from typing import Annotated

import typer

from vstain.cli.app import app

TableFiles = Annotated[
    list[Path] | None, typer.Option(help="Write the table as .md, .csv or .tex. May be repeated.")
]


@app.command()
def compare(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...", help="Tested runs or result files, each PATH or NAME=PATH."
        ),
    ],
    baseline: Annotated[
        str | None, typer.Option(help="The method that differences are from. Default: the first.")
    ] = None,
    out: TableFiles = None,
) -> None:
    """Put methods in one table, with mean ± sd, paired differences and average rank."""
    from vstain.evaluation import comparing

    table = comparing.compare(runs, baseline)
    print(table)
    for path in out or ():
        table.write(path)
