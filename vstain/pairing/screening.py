"""Why a pair is unfit for training. Nothing here looks at how much DAB there is."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from vstain.align.section import pen
from vstain.images import Pixels
from vstain.slide.tissue import Mask, tissue_mask

_SIDE, _CELL = 128, 8
_SHARP = 0.2
_ROUNDING = 0.3
"""What rounding to 8 bits adds to the mean square of the fine detail."""


def fault(he: Pixels, ihc: Pixels, valid: Mask, enlarged: Sequence[float] = (1, 1)) -> str:
    """The reason not to use a registered pair, or "". `enlarged` is how far each was scaled up."""
    if valid.mean() < 0.5:
        return "little overlap"
    if flaw := _flaw(he, "H&E", enlarged[0]) or _flaw(ihc, "IHC", enlarged[1]):
        return flaw
    ours, theirs = _small(he), _small(ihc)
    differs = (_occupied(ours) & _empty(theirs)) | (_empty(ours) & _occupied(theirs))
    return "mismatched: tissue against glass" if differs.mean() > 0.4 else ""


def _flaw(pixels: Pixels, stain: str, enlarged: float) -> str:
    small = _small(pixels)
    if _occupied(small).mean() < 0.05:
        return f"blank {stain}"
    if pen(small).mean() > 0.02:
        return f"inked {stain}"
    return f"blurred {stain}" if sharpness(pixels, enlarged) < _SHARP else ""


def sharpness(pixels: Pixels, enlarged: float = 1.0) -> float:
    """Detail at about 1 px over detail at about 4 px, whatever the contrast."""
    grey = Image.fromarray(pixels).convert("L").convert("F")
    if enlarged > 1:
        width, height = (max(16, round(side / enlarged)) for side in grey.size)
        grey = grey.resize((width, height))
    # Averaging four pixels first keeps sensor noise and JPEG blocks from passing for detail.
    fine, coarse = (ndimage.laplace(np.asarray(grey.reduce(factor))) for factor in (2, 8))
    return float(
        np.sqrt(max(np.square(fine).mean() - _ROUNDING, 0) / (np.square(coarse).mean() + 1e-6))
    )


def _small(pixels: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BOX))


def _occupied(small: Pixels) -> Mask:
    """The cells of a 16 x 16 grid that surely hold tissue, by its darkness or its texture."""
    return (_cells(tissue_mask(small)).mean(axis=(1, 3)) > 0.02) | (
        _cells(small[..., 1]).std(axis=(1, 3)) > 2.5
    )


def _empty(small: Pixels) -> Mask:
    """The cells that are surely glass. Negative stroma can be flat, and only a little darker."""
    light = _cells(small[..., 1]).mean(axis=(1, 3))
    return ~_occupied(small) & (light > np.quantile(light, 0.98) - 4)


def _cells(plane: NDArray[np.uint8] | Mask) -> NDArray[np.float32]:
    return plane.reshape(-1, _CELL, _SIDE // _CELL, _CELL).astype(np.float32)
