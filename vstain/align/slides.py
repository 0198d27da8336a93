"""Registering two slides, with no landmarks and no first guess."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vstain.align.dense import align_pyramids, refine, similarity
from vstain.align.follow import follow
from vstain.align.poses import Pose, best_poses, posed_pyramids, resample, shrunk_size
from vstain.align.section import SIDE, Section
from vstain.align.transform import Floats, Transform

_SCALES = 2 ** (np.arange(-16, 17) / 8)
_COARSE_SIDE = 256


@dataclass(frozen=True)
class Registration:
    transform: Transform
    quality: float
    """The sections' correlation under the stiff transform, from 0 to 1."""
    matched: float
    """The share of their overlap that matches beyond chance."""
    failure: str
    """Why the result must not be used, or "" if it can be."""


@torch.no_grad()
def register_sections(
    fixed: Section, moving: Section, scale: float | None = None, stiff: bool = False
) -> Registration:
    """`scale` is the moving slide's pixels per fixed pixel, and is searched for if None.

    A `stiff` transform bends only where the sections match beyond chance; see `follow`.
    """
    ours, theirs = fixed.densities, moving.densities
    height, width = ours.shape[2:]
    poses = _poses(fixed, moving, scale)
    pose, failure = poses[0].matrix, _doubt(poses, ours)
    *coarse, _ = posed_pyramids(ours, theirs, pose[None], _COARSE_SIDE)
    found = align_pyramids(coarse[0], coarse[1], (height, width))
    nodes = found.nodes
    if not stiff and not failure:
        posed, valid = resample(theirs, pose[None], (height, width), (height, width))
        nodes = follow(ours, posed, valid, nodes, shrunk_size(ours, _COARSE_SIDE))
    nodes = _sharpened(ours, theirs, pose, nodes)
    corners = np.array([[0.5, 0.5, 1], [width - 0.5, height - 0.5, 1]]) @ fixed.to_slide[:2].T
    matrix = moving.to_slide @ pose @ np.linalg.inv(fixed.to_slide)
    transform = Transform(matrix[:2], nodes[0].double().numpy() * fixed.downsample, corners)
    return Registration(transform, float(found.quality), float(found.matched), failure)


def _poses(fixed: Section, moving: Section, scale: float | None) -> list[Pose]:
    """With no scale given, try equal pixels and equal fields, and only then a range."""
    ours, theirs = fixed.densities, moving.densities
    equal_pixels = fixed.downsample / moving.downsample
    if scale:
        return best_poses(ours, theirs, [scale * equal_pixels])
    equal_fields = (theirs.numel() / ours.numel()) ** 0.5
    differ = abs(np.log(equal_fields / equal_pixels)) > 0.04
    poses = best_poses(ours, theirs, [equal_pixels, equal_fields][: 1 + differ])
    if _doubt(poses, ours) or poses[0].score < 0.22:
        return best_poses(ours, theirs, [equal_pixels, *equal_fields * _SCALES])
    return poses


def _doubt(poses: list[Pose], fixed: Tensor) -> str:
    best, *others = poses
    if best.score < 0.15:
        return "they share no structure in any position"
    rivals = [other for other in others if best.score < 1.25 * other.score]
    if best.score > 0.25:
        # A slide often carries several sections of one block, and any of them will do.
        height, width = fixed.shape[2:]
        centre = np.array([width / 2, height / 2, 1])
        moves = (np.linalg.solve(best.matrix, one.matrix) @ centre - centre for one in rivals)
        ambiguous = any(np.linalg.norm(move) < min(height, width) / 2 for move in moves)
    else:
        ambiguous = bool(rivals)
    return "they fit about as well in two different positions" if ambiguous else ""


def _sharpened(fixed: Tensor, moving: Tensor, pose: Floats, nodes: Tensor) -> Tensor:
    """Go on to finer scales for as long as the sections agree in them."""
    size = fixed.shape[2], fixed.shape[3]
    *pyramids, _ = posed_pyramids(fixed, moving, pose[None], SIDE)
    for ours, theirs in zip(*pyramids, strict=True):
        if ours[0, 0].numel() > (1.4 * _COARSE_SIDE) ** 2:
            if similarity(ours, theirs, nodes, size) < 0.3:
                break
            nodes, _ = refine(ours, theirs, nodes, size)
    return nodes
