"""Accuracy and CPU time of the default nucleus detector.

    python tools/benchmarks/nuclei.py KI67_DIR PHANTOM_DIR

KI67_DIR has images/ and masks/ (red positive, blue negative, green border) at 0.25 µm/px. A found
nucleus matches the mask's nucleus that holds its centre, and each of those matches once.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.segmentation import expand_labels

from vstain.clinical.cells import score_pixels
from vstain.images import list_images, match_folders, read_image
from vstain.tables import read_table


def ki67(root: Path, mpp: float | None = 0.25) -> tuple[list[float], list[float]]:
    """Each image's detection F1, and the error of its positive percentage."""
    f1, errors = [], []
    for image, mask in match_folders(root / "images", root / "masks").values():
        red, green, blue = np.moveaxis(read_image(mask) > 127, 2, 0)
        labels, _ = ndimage.label((red | blue) & ~green)
        labels[np.bincount(labels.ravel())[labels] < 20] = 0
        positive = ndimage.mean(red, labels, np.unique(labels)[1:]) > 0.5
        cells = score_pixels(read_image(image), mpp)
        x, y = cells.nuclei.centres.astype(int).T
        matched = set(expand_labels(labels, 3)[y, x]) - {0}
        f1.append(2 * len(matched) / (len(x) + len(positive)))
        errors.append(cells.scores()["positive_percent"] - 100 * positive.mean())
    return f1, errors


def phantom(root: Path, mpp: float | None = 0.5) -> tuple[list[float], list[float]]:
    """Each image's H-score error: the usual score's, and with the H&E count as denominator."""
    levels = defaultdict(list)
    for row in read_table(root / "nuclei.csv", ["image", "level"]):
        levels[row.cells["image"]].append(int(row.cells["level"]))
    usual, by_he, sources = [], [], list_images(root / "valA")
    for name, path in list_images(root / "truth").items():
        scores = score_pixels(read_image(path), mpp, he=read_image(sources[name])).scores()
        usual.append(scores["h_score"] - 100 * np.mean(levels[name]))
        by_he.append(scores["h_score_he"] - 100 * np.mean(levels[name]))
    return usual, by_he


def main(ki67_root: Path, phantom_root: Path) -> None:
    for given in (True, False):
        print("With the pixel size given:" if given else "With the pixel size estimated:")
        start = time.process_time()
        f1, errors = ki67(ki67_root, 0.25 if given else None)
        usual, by_he = phantom(phantom_root, 0.5 if given else None)
        print(f"  Ki67 detection F1 {np.mean(f1):.3f} {np.round(f1, 2)}")
        print(f"  Ki67 percentage error {np.abs(errors).mean():.1f} {np.round(errors, 1)}")
        print(f"  Phantom H-score error {np.abs(usual).mean():.1f}")
        print(f"  Phantom H-score error by the H&E count {np.abs(by_he).mean():.1f}")
        print(f"  {time.process_time() - start:.1f} CPU seconds")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
