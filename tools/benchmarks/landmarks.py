"""Accuracy and time of `register` on serial sections with landmarks.

    python tools/benchmarks/landmarks.py FOLDER [--stiff]

FOLDER has images, each with a CSV of the same name whose rows correspond, and the H&E has "-He-"
in its name. rTRE is a landmark's error over the H&E's diagonal. Times are of the whole call, from
reading the images to writing the warped one.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vstain.align.points import read_points
from vstain.align.register import register
from vstain.align.transform import Floats
from vstain.hardware import keep_freed_memory
from vstain.images import list_images, open_image

POSES = {
    "as scanned": (0, False, 1.0),
    "turned 90": (90, False, 1.0),
    "mirrored": (0, True, 1.0),
    "mirrored, turned 217": (217, True, 1.0),
    "turned 33, scaled 0.6": (33, False, 0.6),
}


def posed(path: Path, degrees: float, mirror: bool, scale: float) -> tuple[Image.Image, Floats]:
    image, points = open_image(path), read_points(path.with_suffix(".csv")).places
    points = (points - np.divide(image.size, 2)) * [-1 if mirror else 1, 1]
    image = ImageOps.mirror(image) if mirror else image
    image = image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    shares = points @ np.array([[cos, -sin], [sin, cos]]) / image.size + 0.5
    image = ImageOps.scale(image, scale)
    return image, shares * image.size


def main(folder: Path, stiff: bool) -> None:
    keep_freed_memory()
    images = list_images(folder)
    he = images.pop(next(name for name in images if "-He-" in name))
    truth, diagonal = read_points(he.with_suffix(".csv")).places, np.hypot(*open_image(he).size)
    print(*images, sep=", ")
    for name, pose in POSES.items():
        errors, seconds = [], []
        for path in images.values():
            image, points = posed(path, *pose)
            with tempfile.TemporaryDirectory() as scratch:
                image.save(moving := Path(scratch, "moving.png"), compress_level=1)
                start = np.array([time.perf_counter(), time.process_time()])
                found = register(he, moving, Path(scratch, "out"), stiff=stiff).transform
                seconds.append([time.perf_counter(), time.process_time()] - start)
            errors.append(np.median(np.hypot(*(found.to_fixed(points) - truth).T)) / diagonal)
        wall, cpu = np.max(seconds, axis=0)
        print(
            f"{name}: median rTRE {np.round(errors, 4)}, mean {np.mean(errors):.5f}; "
            f"slowest pair {wall:.1f} s ({cpu:.1f} s of CPU)"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--stiff" in sys.argv)
