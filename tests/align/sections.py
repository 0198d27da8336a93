"""Synthetic serial sections whose true correspondence is known."""

from functools import cache

import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

GLASS = 243
HAEMATOXYLIN, EOSIN, DAB = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])


@cache
def tissue(height, width, seed=0, outline=False):
    """Maps of stroma, nuclei and positive nuclei, from 0 to 1."""
    random = np.random.default_rng(seed)

    def noise(sigma):
        spectrum = np.fft.rfft2(random.normal(size=(height, width)))
        field = np.fft.irfft2(ndimage.fourier_gaussian(spectrum, sigma, width), (height, width))
        return field / field.std()

    present = noise(12) > -1.2
    if outline:
        y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
        present &= np.hypot(x, y) + 0.05 * noise(40) < 0.9
    nuclei = present & (noise(2.5) + 0.4 * noise(20) > 1)
    stroma = present * (1 + 0.2 * noise(1) + 0.2 * noise(8))
    maps = np.stack([stroma, nuclei, nuclei & (noise(10) > 0)]).astype(np.float32)
    return ndimage.gaussian_filter(maps, (0, 0.6, 0.6))


def _stained(maps, colours):
    return (GLASS * np.exp(-np.tensordot(maps, colours, (0, 0)))).round().clip(0, 255).astype("u1")


def he(maps):
    return _stained(maps, [0.5 * EOSIN + 0.15 * HAEMATOXYLIN, 1.6 * HAEMATOXYLIN, np.zeros(3)])


def ihc(maps, dab=1.5, strength=1.0):
    return _stained(maps, np.array([0.2 * HAEMATOXYLIN, 0.8 * HAEMATOXYLIN, dab * DAB]) * strength)


def bend(points, size=6.0):
    """Where (..., 2) points of the next section came from."""
    x, y = np.moveaxis(points, -1, 0)
    return points + size * np.stack([np.sin(y / 60 + 1) + 0.5, np.cos(x / 70) - 0.3], axis=-1)


def centres(height, width):
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1) + 0.5


def next_section(maps, origin=bend, shape=None):
    """The maps at `origin` of each pixel's centre."""
    where = np.moveaxis(origin(centres(*(shape or maps.shape[1:])))[..., ::-1] - 0.5, -1, 0)
    return np.stack([ndimage.map_coordinates(one, where, order=1, mode="nearest") for one in maps])


def turned(maps, degrees, mirror=False, scale=1.0):
    """The next section on a square scan, and the function from its points to the first one's."""
    height, width = maps.shape[1:]
    side = round(1.1 * scale * max(height, width))
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))

    def origin(points):
        upright = (points - side / 2) / scale @ np.array([[cos, -sin], [sin, cos]])
        return bend(upright * [-1 if mirror else 1, 1] + [width / 2, height / 2])

    return next_section(maps, origin, (side, side)), origin


def save(path, pixels, mpp=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if mpp:
        size = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"}
        tifffile.imwrite(path, pixels, tile=(128, 128), photometric="rgb", **size)
    else:
        Image.fromarray(pixels).save(path)
    return path


def red_correlation(first, second, valid=...):
    return np.corrcoef(first[..., 0][valid].ravel(), second[..., 0][valid].ravel())[0, 1]
