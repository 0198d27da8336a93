"""A picture of some pairs, to judge a set at a glance."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from vstain.align.pixels import overlay
from vstain.images import read_image, write_image

_SIDE, _CAPTION, _GAP, _ACROSS = 160, 16, 12, 3


def contact_sheet(path: Path, pairs: Sequence[tuple[str, Path, Path]]) -> None:
    """Draw each (caption, H&E, IHC) as the two images and their overlay."""
    wide, tall = 3 * _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    size = min(len(pairs), _ACROSS) * wide, -(-len(pairs) // _ACROSS) * tall
    sheet = Image.new("RGB", size, "white")
    for index, (caption, *files) in enumerate(pairs):
        left, top = index % _ACROSS * wide, index // _ACROSS * tall
        he, ihc = (
            np.asarray(ImageOps.contain(Image.fromarray(read_image(file)), (_SIDE, _SIDE)))
            for file in files
        )
        ImageDraw.Draw(sheet).text((left + 2, top + 2), caption[:80], "black")
        sheet.paste(Image.fromarray(np.hstack([he, ihc, overlay(he, ihc)])), (left, top + _CAPTION))
    write_image(path, np.asarray(sheet))
