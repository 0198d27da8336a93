"""`vstain score`."""

from pathlib import Path
from typing import Annotated

import typer

from vstain.cli.app import app
from vstain.errors import VstainError, some


@app.command()
def score(
    images: Annotated[
        Path, typer.Argument(metavar="INPUT", help="An IHC image, a folder of them, or a slide.")
    ],
    marker: Annotated[str, typer.Option(help="A nuclear marker, such as ER, PR or Ki67.")],
    mpp: Annotated[
        float | None, typer.Option(help="µm per pixel. For tiles it is otherwise estimated.")
    ] = None,
    he: Annotated[
        Path | None, typer.Option(help="The same fields in H&E, to divide by their nucleus count.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="For overlays, CSV and GeoJSON. Default: a new ./INPUT-scores."),
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write the scores here.")] = None,
    cuts: Annotated[str, typer.Option(help="DAB densities of 1+, 2+ and 3+.")] = "0.2,0.4,0.6",
    detector: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A detector setting, such as min_diameter=6."),
    ] = None,
) -> None:
    """Find nuclei, and give the H-score, Allred score and positive percentage."""
    from vstain.clinical.blobs import Blobs
    from vstain.console import say
    from vstain.evaluation import scoring
    from vstain.evaluation.outputs import check_output
    from vstain.files import write_json

    try:
        densities = [float(cut) for cut in cuts.split(",")]
    except ValueError:
        raise VstainError(f"--cuts takes three numbers, such as 0.2,0.4,0.6: {cuts!r}.") from None
    blobs = Blobs.check(dict(each.partition("=")[::2] for each in detector or ()), "--detector")
    check_output(json, [".json"], images, he)
    out = out or scoring.free_folder(images)
    result = scoring.score(images, marker, mpp, he, out, densities, blobs)
    if json:
        write_json(json, result)
    if skipped := result["skipped"]:
        say(f"Left out {len(skipped)} that look like H&E: {some(skipped)}.")
    if guess := next((row["mpp"] for row in result["images"] if row["mpp_estimated"]), None):
        say(f"No pixel size: the nuclei suggest {guess} µm/px. Give --mpp if you know it.")
    print(f"{marker}: {result['nuclei']} nuclei; at 0, 1+, 2+ and 3+: {result['levels']}")
    for suffix, title in (("", "Of the nuclei found"), ("_he", "Of the {} nuclei in the H&E")):
        if f"h_score{suffix}" in result:
            keys = "positive_percent", "h_score", "allred", "allred_ps", "allred_is"
            values = [result[key + suffix] for key in keys]
            line = "{:.1f} % positive, H-score {:.1f}, Allred {} (PS {} + IS {})"
            scores = "the scores are undefined" if None in values else line.format(*values)
            print(f"{title.format(result.get('nuclei_he'))}: {scores}")
    say(f"Overlays, tables and GeoJSON are in {out}")
