"""SSIM and PSNR over a folder of pairs, against a scikit-image loop, and the memory it takes.

    python tools/benchmarks/evaluate.py FIRST_DIR SECOND_DIR [PAIRS]

The two folders' images are linked in turn until there are PAIRS pairs (200 by default). Every
figure includes decoding. Ours also include the flat control and the intervals, and the command's
include starting Python.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from vstain.evaluation.evaluating import evaluate
from vstain.images import match_folders


def link(pairs: list[tuple[Path, Path]], count: int, root: Path) -> tuple[Path, Path]:
    folders = root / f"predicted{count}", root / f"real{count}"
    for side, folder in enumerate(folders):
        folder.mkdir()
        for number, pair in zip(range(count), cycle(pairs)):
            (folder / f"{number}{pair[side].suffix}").symlink_to(pair[side].resolve())
    return folders


def loop(predicted: Path, real: Path) -> list[float]:
    rows = []
    for paths in match_folders(predicted, real).values():
        x, y = (np.asarray(Image.open(path).convert("RGB")) for path in paths)
        rows.append([structural_similarity(x, y, channel_axis=2), peak_signal_noise_ratio(x, y)])
    return np.mean(rows, axis=0).tolist()


def python(predicted: Path, real: Path) -> list[float]:
    result = evaluate(predicted, real, protocol="bci")
    return [result["ssim"], result["psnr"]]


def command(predicted: Path, real: Path) -> list[float]:
    file = real.with_suffix(".json")
    arguments = ["evaluate", str(predicted), str(real), "--protocol", "bci", "--json", str(file)]
    child = subprocess.Popen(
        [sys.executable, "-m", "vstain", *arguments], stdout=subprocess.DEVNULL
    )
    peak = 0
    while child.poll() is None:  # A child's own rusage would start from this process's peak.
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
        time.sleep(0.02)
    result = json.loads(file.read_text())
    print(f"  peak memory for {result['n']} pairs: {peak / 1024:.0f} MB")
    return [result["ssim"], result["psnr"]]


def timed(run: Callable[[Path, Path], list[float]], *folders: Path) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    ssim, psnr = run(*folders)
    wall, cpu = time.perf_counter() - wall, sum(os.times()[:4]) - cpu
    print(f"{run.__name__}: {wall:.1f} s, {cpu:.1f} CPU s, SSIM {ssim:.6f}, PSNR {psnr:.5f}")
    return wall, cpu


def main(first: str, second: str, count: str = "200") -> None:
    pairs = list(match_folders(Path(first), Path(second)).values())
    with TemporaryDirectory() as root:
        folders = link(pairs, int(count), Path(root))
        baseline = timed(loop, *folders)
        for run in (python, command):
            wall, cpu = np.divide(baseline, timed(run, *folders))
            print(f"  {wall:.1f} times as fast as the loop; {cpu:.1f} times by CPU time")
        command(*link(pairs, max(1, int(count) // 5), Path(root)))


if __name__ == "__main__":
    main(*sys.argv[1:])
