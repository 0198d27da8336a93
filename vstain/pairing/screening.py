"""Why a pair is unfit for training. Nothing here looks at how much DAB there is."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from vstain.images import Pixels
from vstain.slide.tissue import Mask, ink_mask, tissue_mask

_SIDE, _CELL = 128, 8
_SHARP = 0.2
_ROUNDING = 0.3
"""What rounding to 8 bits adds to the mean square of the fine detail."""


def flaw(pixels: Pixels, stain: str, enlarged: float = 1.0) -> str:
    """The reason not to use one image, or "". `enlarged` is how far it was scaled up."""
    small = _small(pixels)
    if _occupied(small).mean() < 0.05:
        return f"blank {stain}"
    # The darkest DAB is nearly black too, but stays brown, and is broken up by cell borders.
    ink = ink_mask(small) & (small[..., 0].astype(np.int16) - small[..., 2] < 8)
    if ndimage.binary_opening(ink, np.ones((4, 4))).mean() > 0.02:
        return f"inked {stain}"
    return f"blurred {stain}" if sharpness(pixels, enlarged) < _SHARP else ""


def disagreement(he: Pixels, ihc: Pixels, valid: Mask) -> str:
    """The reason not to use a registered pair, or ""."""
    if valid.mean() < 0.5:
        return "little overlap"
    differs = _occupied(_small(he)) != _occupied(_small(ihc))
    return "mismatched: tissue against glass" if differs.mean() > 0.4 else ""


def sharpness(pixels: Pixels, enlarged: float = 1.0) -> float:
    """Detail at about 1 px over detail at about 4 px, whatever the contrast."""
    grey = Image.fromarray(pixels).convert("L").convert("F")
    if enlarged > 1:
        grey = grey.resize((round(grey.width / enlarged), round(grey.height / enlarged)))
    # Averaging four pixels first keeps sensor noise and JPEG blocks from passing for detail.
    fine, coarse = (ndimage.laplace(np.asarray(grey.reduce(factor))) for factor in (2, 8))
    return float(
        np.sqrt(max(np.square(fine).mean() - _ROUNDING, 0) / (np.square(coarse).mean() + 1e-6))
    )


def _small(pixels: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BOX))


def _occupied(small: Pixels) -> Mask:
    """The cells of a 16 x 16 grid that hold tissue. The palest is told from glass by its texture."""
    return (_cells(tissue_mask(small)).mean(axis=(1, 3)) > 0.02) | (
        _cells(small[..., 1]).std(axis=(1, 3)) > 2.5
    )


def _cells(plane: NDArray[np.uint8] | Mask) -> NDArray[np.float32]:
    return plane.reshape(-1, _CELL, _SIDE // _CELL, _CELL).astype(np.float32)
