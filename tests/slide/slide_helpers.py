"""Synthetic slides for the tests."""

import numpy as np
import tifffile
from scipy import ndimage

GLASS = 243


def tissue(height, width, seed=0):
    """Pink stroma with purple nuclei."""
    noise = np.random.default_rng(seed).normal(size=(height, width)).astype(np.float32)
    field = ndimage.gaussian_filter(noise, 3)
    nuclei = np.clip(field / field.std() * 0.5 + 0.2, 0, 1)[..., None]
    return (np.array([230, 160, 200]) * (1 - nuclei) + np.array([90, 50, 140]) * nuclei).astype(
        np.uint8
    )


def glass(height, width, seed=0):
    return np.random.default_rng(seed).integers(GLASS - 3, GLASS + 4, (height, width, 3), np.uint8)


def half_tissue(height, width, seed=0):
    pixels = glass(height, width, seed)
    pixels[:, : width // 2] = tissue(height, width // 2, seed)
    return pixels


def save_slide(path, pixels, mpp=0.5, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if mpp:
        options |= {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, pixels, **{"tile": (128, 128), "photometric": "rgb"} | options)
    return path


def save_svs(path, pixels, mpp=0.5, fields=""):
    """An Aperio file with a second level, a label and a macro image, which OpenSlide reads."""
    height, width = pixels.shape[:2]
    head = "Aperio Image Library v12\r\n"
    common = {"photometric": "rgb", "metadata": None}
    tiled = common | {"tile": (128, 128), "compression": "zlib"}
    even = pixels[: height // 2 * 2, : width // 2 * 2].reshape(height // 2, 2, width // 2, 2, 3)
    with tifffile.TiffWriter(path) as file:
        file.write(pixels, description=f"{head}|AppMag = 20|MPP = {mpp}{fields}", **tiled)
        file.write(pixels[::8, ::8], description=head, **common)
        file.write(even.mean(axis=(1, 3)).round().astype(np.uint8), description=head, **tiled)
        file.write(tissue(40, 40), description=f"{head}label 40x40", subfiletype=1, **common)
        file.write(tissue(40, 90), description=f"{head}macro 90x40", subfiletype=9, **common)
    return path


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float))
