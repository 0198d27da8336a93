"""What two stains of one tissue have in common: where it is denser than its surroundings."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_NOISE = 0.004
"""Density differences this small are the scanner's, and are not amplified."""


def density(images: Tensor) -> Tensor:
    """(B, 3, H, W) in [-1, 1] -> (B, 2, H, W): the optical density of red and of green.

    Haematoxylin and DAB absorb red and eosin does not, so red shows nuclei in either stain.
    Green shows all tissue. Pure black is a scanner's or an editor's fill, and counts as glass.
    """
    light = (images.float() + 1) / 2
    light = torch.where(light.amax(dim=1, keepdim=True) < 0.02, 1.0, light[:, :2])
    return -torch.log(0.1 + 0.9 * light)


def shrink(images: Tensor, size: tuple[int, int]) -> Tensor:
    return (
        images
        if images.shape[2:] == size
        else F.interpolate(images, size, mode="bilinear", antialias=True)
    )


def bell(first: Tensor, second: Tensor, sigma: float) -> Tensor:
    """Gaussian weights, peaking at 1, between two lists of positions."""
    exponent = ((first[:, None] - second) / sigma).square() / 2
    # Weights too small to matter would be denormal numbers, which are very slow.
    return torch.exp(-exponent.clamp(max=16)) * (exponent < 16)


def blur(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian, as sums of shifted copies: for so few channels `conv2d` is much slower."""
    reach = round(2.5 * sigma)
    taps = [math.exp(-((offset / sigma) ** 2) / 2) for offset in range(-reach, reach + 1)]
    result = F.pad(images, [reach] * 4, "replicate")
    for axis in (2, 3):
        source, length = result, images.shape[axis]
        result = source.narrow(axis, 0, length) * (taps[0] / sum(taps))
        for start, tap in enumerate(taps[1:], 1):
            result.add_(source.narrow(axis, start, length), alpha=tap / sum(taps))
    return result


def structure(densities: Tensor) -> Tensor:
    """Band-passed density over its local contrast: about ±1 in tissue of any stain, 0 in glass.

    The mean product of two such maps is their local normalised cross-correlation.
    """
    band = blur(densities, 0.7) - blur(densities, 3.0)
    energy = blur(band.square(), 4.0)
    floor = 0.1 * energy.sqrt().mean(dim=(2, 3), keepdim=True).square() + _NOISE**2
    return band * torch.rsqrt(energy + floor)


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """(B,): the correlation of two batches of structure maps, and 0 where either is blank."""
    energies = first.square().mean(dim=(1, 2, 3)) * second.square().mean(dim=(1, 2, 3))
    return (first * second).mean(dim=(1, 2, 3)) * torch.rsqrt(energies + 1e-6)
