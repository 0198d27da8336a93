"""`vstain stain`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vstain.cli.app import app


@app.command()
def stain(
    model: Annotated[str, Argument(help="A model folder or a Hub repo.")],
    source: Annotated[
        Path, Argument(metavar="INPUT", help="An H&E image or slide, or a folder of them.")
    ],
    output: Annotated[
        Path,
        Argument(help="A file or a folder. For a slide: .ome.tif (QuPath) or .tif (OpenSlide)."),
    ],
    mpp: Annotated[
        float | None, Option(help="The input's µm per pixel, in place of what its file states.")
    ] = None,
    reference: Annotated[
        Path | None, Option(metavar="IHC_IMAGE", help="A real IHC image whose style to use.")
    ] = None,
    region: Annotated[
        Path | None,
        Option(
            metavar="GEOJSON",
            help="Stain only inside these QuPath annotations. For a folder: a folder of them.",
        ),
    ] = None,
    lossless: Annotated[
        bool, Option("--lossless", help="Compress slides with deflate instead of JPEG.")
    ] = False,
    slide_format: Annotated[
        str, Option(help="How slides end in an output folder: ome.tif or tif.")
    ] = "ome.tif",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace outputs that exist already.")
    ] = False,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:1 or mps. The best there is by default.")
    ] = None,
) -> None:
    """Stain an H&E image, a whole slide or a folder.

    Run it again to go on after an interruption: finished files are skipped.
    """
    from vstain.factory import from_pretrained
    from vstain.staining import run

    stainer = from_pretrained(model, device)
    if not stainer.window:
        # oneDNN keeps a kernel for each shape that it meets. Blocks come in many shapes, and the
        # kernels, strewn through the heap, keep freed activations from being used again.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "24")
    run.stain(
        stainer,
        source,
        output,
        mpp=mpp,
        reference=reference,
        region=region,
        lossless=lossless,
        slide_format=slide_format,
        overwrite=overwrite,
    )
