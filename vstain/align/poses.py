"""Finding how one section lies on another: any rotation, mirrored or not, at any shift and scale.

A pose is a 3 x 3 matrix from the fixed image's pixels to the moving one's, both counted from the
top left corner. Images are the output of `features.density`, as (1, 2, H, W).
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional as F

from vstain.align.dense import align_pyramids, pyramid
from vstain.align.features import shrink, structure
from vstain.align.transform import Floats

_ANGLES = 72
_SEARCH_SIDE, _LARGEST_CANVAS, _TRIAL_SIDE, _TRIALS = 64, 160, 140, 6


@dataclass(frozen=True)
class Pose:
    matrix: Floats
    score: float


def best_poses(fixed: Tensor, moving: Tensor, scales: Iterable[float]) -> list[Pose]:
    """Distinct poses, the best first. `scales` are the moving pixels per fixed pixel to try.

    Every rotation is correlated at every shift, on thumbnails. The few best are then registered
    densely, and ranked by how well that went.
    """
    found = [pose for scale in scales for pose in _search(fixed, moving, scale)]
    tried = np.stack([pose.matrix for pose in _distinct(found, fixed, 0.1)[:_TRIALS]])
    ours, theirs, overlap = posed_pyramids(fixed, moving, tried, _TRIAL_SIDE)
    alignment = align_pyramids(ours, theirs, (fixed.shape[2], fixed.shape[3]))
    scores = (alignment.quality * overlap.sqrt()).tolist()
    fitted = [
        Pose(matrix @ _affine_part(nodes, fixed), score)
        for matrix, nodes, score in zip(tried, alignment.nodes, scores, strict=True)
    ]
    return _distinct(fitted, fixed, 0.2)


def posed_pyramids(
    fixed: Tensor, moving: Tensor, poses: Floats, side: float
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Both images' pyramids under each of (B, 3, 3) poses, and the share of `fixed` that it covers.

    The finest level has as many pixels as a square of `side`, at most.
    """
    size = shrunk_size(fixed, side)
    posed, valid = resample(moving, poses, (fixed.shape[2], fixed.shape[3]), size)
    ours = [
        level.expand(len(poses), -1, -1, -1) for level in pyramid(shrink(fixed, size), max(size))
    ]
    theirs = [
        level * shrink(valid, (level.shape[2], level.shape[3]))
        for level in pyramid(posed, max(size))
    ]
    return ours, theirs, valid.mean(dim=(1, 2, 3))


def shrunk_size(images: Tensor, side: float) -> tuple[int, int]:
    height, width = images.shape[2:]
    return _scaled(images, min(1.0, side / (height * width) ** 0.5))


def resample(
    moving: Tensor, poses: Floats, extent: tuple[int, int], size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """`moving` under each pose, and where it reaches. `size` pixels cover the fixed `extent`."""
    step = np.median(np.abs(np.linalg.det(poses))) ** 0.5 * extent[1] / size[1]
    source = shrink(moving, _scaled(moving, min(1.0, 1.5 / step)))
    thetas = np.linalg.inv(_from_unit(*moving.shape[2:])) @ poses @ _from_unit(*extent)
    grid = F.affine_grid(moving.new_tensor(thetas[:, :2]), [len(poses), 1, *size], False)
    posed = F.grid_sample(source.expand(len(poses), -1, -1, -1), grid, "bilinear", "border", False)
    return posed, (grid.abs().amax(dim=-1) <= 1)[:, None].float()


def _search(fixed: Tensor, moving: Tensor, scale: float) -> list[Pose]:
    """The best shift for each of the best rotations, at one scale."""
    shapes = np.array(fixed.shape[2:]), np.array(moving.shape[2:]) / scale
    reach = 1.2 * max(np.hypot(*shape) for shape in shapes)
    step = max(min(shape.prod() for shape in shapes) ** 0.5 / _SEARCH_SIDE, reach / _LARGEST_CANVAS)
    side = next_fast_len(int(reach / step), real=True)
    ours, theirs = (
        structure(shrink(images, _scaled(images, factor))).mean(dim=1, keepdim=True)
        for images, factor in ((fixed, 1 / step), (moving, 1 / (step * scale)))
    )
    angles = np.arange(_ANGLES) * 2 * np.pi / _ANGLES
    turns = np.array([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]])
    turns = np.concatenate([turns.transpose(2, 0, 1) * [sign, 1] for sign in (1, -1)])

    def spectra(images: Tensor, shape: Floats, matrices: Floats) -> Tensor:
        """Of the image about its centre, turned by each matrix, on a square canvas."""
        thetas = F.pad(images.new_tensor(matrices * side * step / shape[::-1, None]), (0, 1))
        grid = F.affine_grid(thetas, [len(thetas), 1, side, side], False)
        return torch.fft.rfft2(
            F.grid_sample(images, grid.view(1, -1, side, 2), align_corners=False).view(
                -1, side, side
            )
        )

    product = spectra(theirs, shapes[1], turns) * spectra(ours, shapes[0], np.eye(2)[None]).conj()
    sums = torch.fft.irfft2(product, (side, side)).flatten(1)
    peaks, places = sums.max(dim=1)
    # In standard deviations, so that scales can be compared.
    scores = peaks * torch.rsqrt(sums.square().mean() + 1e-9)
    poses = []
    for index in scores.topk(3 * _TRIALS).indices.tolist():
        shift = (np.array(divmod(int(places[index]), side))[::-1] + side // 2) % side - side // 2
        matrix = np.eye(3)
        matrix[:2, :2] = scale * turns[index]
        matrix[:2, 2] = (
            matrix[:2, :2] @ (shift * step - shapes[0][::-1] / 2) + scale * shapes[1][::-1] / 2
        )
        poses.append(Pose(matrix, float(scores[index])))
    return poses


def _distinct(poses: list[Pose], fixed: Tensor, apart: float) -> list[Pose]:
    """The best first, less those that put the image's corners near where a better one does."""
    corners = _from_unit(*fixed.shape[2:]) @ [[-1, 1, 1, -1], [-1, -1, 1, 1], [1, 1, 1, 1]]
    least = apart * np.hypot(*fixed.shape[2:])
    kept: list[Pose] = []
    for pose in sorted(poses, key=lambda pose: -pose.score):
        moves = (np.linalg.solve(other.matrix, pose.matrix) @ corners - corners for other in kept)
        if len(kept) < _TRIALS and all(
            np.linalg.norm(move, axis=0).mean() > least for move in moves
        ):
            kept.append(pose)
    return kept


def _affine_part(nodes: Tensor, fixed: Tensor) -> Floats:
    """The matrix nearest to a field of (2, h, w) nodes."""
    ys, xs = (
        np.linspace(0.5, side - 0.5, count)
        for side, count in zip(fixed.shape[2:], nodes.shape[1:], strict=True)
    )
    places = np.stack([*np.meshgrid(xs, ys), np.ones(nodes.shape[1:])]).reshape(3, -1)
    moves = np.pad(nodes.flatten(1).numpy(), ((0, 1), (0, 0)))
    return np.eye(3) + moves @ np.linalg.pinv(places)


def _from_unit(height: int, width: int) -> Floats:
    """From coordinates that run from -1 to 1, to pixels."""
    return np.array([[width / 2, 0, width / 2], [0, height / 2, height / 2], [0, 0, 1]])


def _scaled(images: Tensor, factor: float) -> tuple[int, int]:
    height, width = (max(2, round(side * factor)) for side in images.shape[2:])
    return height, width
