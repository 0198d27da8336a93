"""The peak memory of `vstain stain` on a large slide, and on one with a tenth of its area.

    python tools/benchmarks/slide_memory.py MODEL SLIDE [--side 40000] [--filled 0.15]

The slides are mosaics of SLIDE, a small scan, with `filled` of the places taken and the rest
glass. Linux only.
"""

import multiprocessing
import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer

from vstain.slide.reader import open_slide
from vstain.slide.tissue import glass_colour
from vstain.slide.writer import TILE, SlideWriter


def write_mosaic(scan: Path, path: Path, side: int, filled: float) -> None:
    with open_slide(scan) as source:
        piece = source.read(0, 0, source.width // TILE * TILE, source.height // TILE * TILE)
    places = list(product(range(0, side, piece.shape[1]), range(0, side, piece.shape[0])))
    with SlideWriter(path, side, side, source.mpp, glass=glass_colour(piece)) as writer:
        for index in np.linspace(0, len(places) - 1, max(1, round(filled * len(places)))):
            x, y = places[int(index)]
            writer.put(x, y, piece[: side - y, : side - x])


def main(model: str, slide: Path, side: int = 40_000, filled: float = 0.15) -> None:
    for size in (round(side / 10**0.5), side):
        with TemporaryDirectory() as folder:
            source, output = Path(folder, "he.tif"), Path(folder, "ihc.ome.tif")
            # Made in a process of its own, since a child's peak starts from its parent's.
            with multiprocessing.Pool(1) as pool:
                pool.apply(write_mosaic, (slide, source, size, filled))
            child = subprocess.Popen(
                [sys.executable, "-m", "vstain", "stain", model, source, output]
            )
            _, status, used = os.wait4(child.pid, 0)
            if status:
                sys.exit("Staining failed.")
            seconds = used.ru_utime + used.ru_stime
            print(f"{size} x {size} px: {used.ru_maxrss / 1024:.0f} MB, {seconds:.0f} processor s")


if __name__ == "__main__":
    typer.run(main)
