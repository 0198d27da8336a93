"""One pass over the images that takes every metric's rows, for the stain and for the controls."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import torch
from scipy.ndimage import minimum_filter
from torch import Tensor

from vstain.console import progress_bar
from vstain.errors import VstainError
from vstain.evaluation.samples import Sample
from vstain.hardware import keep_freed_memory
from vstain.images import Pixels
from vstain.metrics.base import Metric, WindowMetric, measure_all
from vstain.slide.pipeline import overlap

Key = tuple[str, str]
"""What was scored (`predicted`, `flat`, `he`, `warped` or `content`), and by which metric."""
_BATCH_PIXELS = 2**19


class Measurements(ExitStack):
    """Rows wait in temporary files, because features would otherwise fill memory."""

    def __init__(self) -> None:
        super().__init__()
        self.files: dict[Key, tuple[IO[bytes], torch.Size]] = {}
        self.sizes: set[tuple[int, int]] = set()
        self.checksums: list[int] = []

    def add(self, key: Key, rows: Tensor) -> None:
        if key not in self.files:
            self.files[key] = self.enter_context(TemporaryFile()), rows.shape[1:]  # noqa: SIM115
        self.files[key][0].write(rows.cpu().float().numpy().tobytes())

    def rows(self, key: Key) -> Tensor:
        file, shape = self.files[key]
        file.seek(0)
        return torch.from_numpy(np.fromfile(file, np.float32)).view(-1, *shape)

    def fingerprint(self) -> str:
        """Equal for two evaluations if they had the same real images."""
        return hashlib.sha256(repr(sorted(self.checksums)).encode()).hexdigest()[:16]

    @torch.inference_mode()
    def take(
        self,
        samples: Sequence[Sample],
        size: int | None,
        metrics: Mapping[str, Metric],
        content: Mapping[str, Metric],
        controls: bool,
        device: torch.device,
    ) -> None:
        keep_freed_memory()
        budget = _BATCH_PIXELS * (1 if device.type == "cpu" else 8)
        waiting: list[dict[str, Tensor]] = []

        def read(sample: Sample) -> tuple[dict[str, Tensor], int]:
            images, checksum = sample.load(size)
            _check_size(sample.name, images["real"], metrics)
            if "mask" in images:
                _check_mask(sample, images["mask"], metrics)
            planes = {role: pixels.transpose(2, 0, 1).copy() for role, pixels in images.items()}
            return {role: torch.from_numpy(each) for role, each in planes.items()}, checksum

        def flush() -> None:
            batch = {r: torch.stack([each[r] for each in waiting]).to(device) for r in waiting[0]}
            waiting.clear()
            real, he = batch.pop("real"), batch.pop("he", None)
            mask = batch.pop("mask") > 0 if "mask" in batch else None
            if controls:
                flat = _mean_colour(real, mask).expand_as(real)
                batch |= {"flat": flat} | ({} if he is None else {"he": he})
            rows = measure_all(metrics, batch, real, mask)
            if he is not None:
                rows |= measure_all(content, {"content": batch["predicted"]}, he, mask)
            for key, each in rows.items():
                self.add(key, each)

        def work(sample: Sample, loaded: tuple[dict[str, Tensor], int]) -> None:
            images, checksum = loaded
            if waiting and (
                waiting[0]["real"].shape != images["real"].shape
                or waiting[0].keys() != images.keys()
            ):
                flush()
            waiting.append(images)
            _, height, width = images["real"].shape
            self.sizes.add((width, height))
            self.checksums.append(checksum)
            if len(waiting) * height * width >= budget or len(waiting) == 16:
                flush()
            bar.advance(task)

        with progress_bar() as bar:
            task = bar.add_task("Evaluating", total=len(samples))
            overlap(samples, read, work, lambda *_: None)
        if waiting:
            flush()


def _mean_colour(images: Tensor, mask: Tensor | None) -> Tensor:
    values = images.float() if mask is None else images.float().where(mask, torch.nan)
    mean = torch.mean if mask is None else torch.nanmean
    return mean(values, (2, 3), keepdim=True).round().byte()


def _check_mask(sample: Sample, mask: Pixels, metrics: Mapping[str, Metric]) -> None:
    side = max((m.smallest for m in metrics.values() if isinstance(m, WindowMetric)), default=1)
    if not minimum_filter(mask[..., 0], side, mode="constant").any():
        raise VstainError(f"{sample.mask} leaves too little of {sample.name}. Remove the pair.")


def _check_size(name: str, pixels: Pixels, metrics: Mapping[str, Metric]) -> None:
    height, width = pixels.shape[:2]
    for key, metric in metrics.items():
        if min(height, width) < metric.smallest or height * width > metric.most_pixels:
            raise VstainError(
                f"{name} is {width} x {height} px, and {key} takes from {metric.smallest} px "
                f"a side to {metric.most_pixels / 1e6:.1f} megapixels. Use other tiles or metrics."
            )
