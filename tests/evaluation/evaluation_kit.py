"""Synthetic IHC with known answers."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

HAEMATOXYLIN = np.array([0.650, 0.704, 0.286])
DAB = np.array([0.268, 0.570, 0.776])
EOSIN = np.array([0.072, 0.990, 0.105])
LEVEL_DAB = (0, 0.3, 0.5, 0.8)


def discs(levels, radius=8, across=10, white=255, counterstain=0.35, eosin=0):
    """A grid of round nuclei at these levels, and their centres."""
    pitch = 4 * radius
    y, x = np.mgrid[: pitch * -(-len(levels) // across), : pitch * across]
    index = y // pitch * across + x // pitch
    inside = np.hypot(x % pitch + 0.5 - pitch / 2, y % pitch + 0.5 - pitch / 2) <= radius
    inside &= index < len(levels)
    dab = np.take(LEVEL_DAB, np.take(levels, index, mode="clip"))[..., None]
    density = inside[..., None] * (counterstain * HAEMATOXYLIN + dab * DAB)
    density += eosin * EOSIN * (x > 2)[..., None]
    number = np.arange(len(levels))
    centres = (np.stack([number % across, number // across], axis=1) + 0.5) * pitch
    return (white * 10**-density).round().astype(np.uint8), centres


def texture(seed, height=32, width=32, brown=0.5):
    """Fine-grained haematoxylin and DAB."""
    noise = np.random.default_rng(seed).normal(size=(height, width, 2))
    amounts = (gaussian_filter(noise, (1, 1, 0)) * 2).clip(0) * (0.6, brown)
    return (245 * 10 ** -(amounts @ [HAEMATOXYLIN, DAB])).round().astype(np.uint8)


def noisy(pixels, sd, seed=0):
    noise = np.random.default_rng(seed).normal(0, sd, pixels.shape)
    return (pixels + noise).round().clip(0, 255).astype(np.uint8)


def save(folder, images, suffix=".png"):
    for name, pixels in images.items():
        path = folder / f"{name}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder
