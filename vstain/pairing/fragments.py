"""Finding pieces of tissue that two registered slides do not share, such as on-slide controls.

One tile of serial sections often matches no better than chance, but a whole fragment does.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

from vstain.align.dense import pyramid
from vstain.align.features import density
from vstain.align.pixels import to_batch
from vstain.align.section import Section
from vstain.images import Pixels
from vstain.slide.tissue import Mask

_CHANCE = 0.1
_FEWEST_PIXELS = 400
_GAP = _OUTLINE = 9


def foreign_tissue(section: Section, warped: Pixels) -> Mask:
    """The fragments of `section` that match `warped`, on its grid, only by chance.

    A fragment is spared if it is too small to judge, or if no other matches either.
    """
    closed = ndimage.minimum_filter(ndimage.maximum_filter(section.tissue, _GAP), _GAP)
    labels, count = ndimage.label(ndimage.binary_fill_holes(closed))
    total, votes = np.zeros((2, count + 1))
    levels = (pyramid(one, 256)[-2:] for one in (section.densities, density(to_batch([warped]))))
    for first, second in zip(*levels, strict=True):
        ours, theirs = first[0].numpy(), second[0].numpy()
        small = np.asarray(
            Image.fromarray(labels).resize(ours.shape[:0:-1], Image.Resampling.NEAREST)
        )
        # Any two pieces that lie on each other agree along their outline, so that is left out.
        inner = (small * ndimage.minimum_filter(small > 0, _OUTLINE)).ravel()
        shared, *energies = (
            np.bincount(inner, product.sum(axis=0).ravel(), count + 1)
            for product in (ours * theirs, ours**2, theirs**2)
        )
        judged = np.bincount(inner, minlength=count + 1) >= _FEWEST_PIXELS
        judged[0] = False
        total += judged * shared / np.sqrt(energies[0] * energies[1] + 1e-6)
        votes += judged
    at_chance = total < _CHANCE * votes
    return (at_chance & votes[~at_chance].any())[labels]
