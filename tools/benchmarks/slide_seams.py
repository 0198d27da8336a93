"""The step across block borders in a stained slide, against the step between other neighbours.

    python tools/benchmarks/slide_seams.py MODEL SLIDE [--mpp X] [--block 256]

A ratio of 1 is no seam. "Beside" is the step one and two pixels from a border, which blending
would bring below 1. "Inside" is the step at every 32nd pixel within blocks: what the network's
stride, resampling and JPEG give at such positions without any border. Only tissue counts. The
last row stains each block alone, for scale.

A scan has steps of its own where its compressed tiles meet, and a stain inherits them. `--cut`
pixels are taken off the top and left so that those do not fall on the blocks' borders.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
import typer

import vstain
from vstain import tiling
from vstain.images import Pixels
from vstain.slide.painting import block_side
from vstain.slide.reader import open_slide
from vstain.slide.survey import survey
from vstain.slide.tissue import Mask
from vstain.staining.run import stain
from vstain.staining.slides import network_scale


def ratios(pixels: Pixels, tissue: Mask, side: int) -> str:
    steps, counts = np.zeros((2, side))
    for image, mask in ((pixels, tissue), (pixels.swapaxes(0, 1), tissue.T)):
        both = mask[1:] & mask[:-1]
        step = np.abs(np.diff(image.astype(np.int16), axis=0)).mean(axis=2, dtype=np.float32)
        phase = np.arange(1, len(image)) % side
        steps += np.bincount(phase, (step * both).sum(axis=1), side)
        counts += np.bincount(phase, both.sum(axis=1), side)
    across, beside, inside, others = (
        steps[phases].sum() / counts[phases].sum()
        for phases in ([0], [-2, -1, 1, 2], np.s_[32::32], np.s_[1:])
    )
    return ", ".join(
        f"{name} {step / others:.3f}"
        for name, step in (("across", across), ("beside", beside), ("inside", inside))
    )


def main(
    model: str, slide: Path, mpp: float | None = None, block: int = 256, cut: int = 37
) -> None:
    tiling.BLOCK = block  # Small blocks give many borders to average over.
    stainer = vstain.from_pretrained(model)
    with open_slide(slide, mpp) as scan:
        he, mpp = scan.overview(1)[cut:, cut:], scan.require_mpp()
    with TemporaryDirectory() as folder:
        slide = Path(folder, "he.tif")
        tifffile.imwrite(slide, he)
        with open_slide(slide, mpp) as source:
            scale, found = network_scale(stainer, source), survey(source)
        side = block_side(tiling.Brush(np.copy, stainer.halo, stainer.grid), scale)
        inside = found.enlarged(found.interior, 0, 0, source.width, source.height, 1)
        tissue = np.asarray(inside) == 255
        print(f"the H&E itself:   {ratios(he, tissue, side)}")
        for name, lossless in (("lossless", True), ("JPEG", False)):
            [path] = stain(stainer, slide, Path(folder, f"{name}.tif"), mpp=mpp, lossless=lossless)
            print(f"{name + ':':17} {ratios(tifffile.imread(path), tissue, side)}")
    alone = he.copy()
    for top, left, height, width in tiling.blocks(source.height, source.width, side):
        part = np.s_[top : top + height, left : left + width]
        if tissue[part].any():
            alone[part] = stainer.stain(he[part], mpp)
    print(f"each block alone: {ratios(alone, tissue, side)}")


if __name__ == "__main__":
    typer.run(main)
