"""The time to stain a slide, against the bare network's time on the slide's tissue area.

    python tools/benchmarks/slide_speed.py MODEL SLIDE [--mpp X]

The bare network runs on 512 px tiles already in memory, in the arithmetic that staining uses.
The slide's time is everything from opening the scan to the finished file and its preview.
"""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import typer

import vstain
from vstain.hardware import autocast, keep_freed_memory
from vstain.slide.painting import tissue_samples
from vstain.slide.reader import open_slide
from vstain.slide.survey import survey
from vstain.staining.run import stain
from vstain.staining.slides import network_scale
from vstain.tensors import to_tensor


def timed(work: Callable[[], object]) -> np.ndarray:
    """Wall and processor seconds."""
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - start


def main(model: str, slide: Path, mpp: float | None = None) -> None:
    stainer = vstain.from_pretrained(model)
    side = stainer.window or 512
    with open_slide(slide, mpp) as source:
        scale, found = network_scale(stainer, source), survey(source)
        area = np.count_nonzero(found.tissue) * (found.downsample / scale) ** 2
        tile = to_tensor(tissue_samples(source, found, scale, side)[0][None], stainer.device)
    keep_freed_memory()
    with torch.inference_mode(), autocast(stainer.device):
        passes = [timed(lambda: stainer(tile).cpu()) for _ in range(6)]
    bare = np.median(passes[1:], axis=0) * area / side**2
    with TemporaryDirectory() as folder:
        whole = timed(lambda: stain(stainer, slide, Path(folder, "out.ome.tif"), mpp=mpp))
    print(f"tissue: {area / 1e6:.1f} megapixels at the network's scale")
    for clock, ours, theirs in zip(("wall", "processor"), whole, bare, strict=True):
        print(f"{clock}: slide {ours:.1f} s, bare {theirs:.1f} s, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    typer.run(main)
