"""The convolutional encoder and decoder of a VQ-VAE, laid out as in VAR (Tian et al. 2024)."""

import math
from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from vstain.components.layers import UpConv
from vstain.components.statistics import TileNorm


class _GroupNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = TileNorm(math.gcd(32, channels), eps=1e-6)
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        # Batch norm with a mean of 0 and a variance of 1 is the quickest scale and shift there is.
        zero = torch.zeros_like(self.bias)
        return F.batch_norm(self.norm(x), zero, zero + 1, self.weight, self.bias, eps=1e-12)


def _activation(channels: int, norm: bool) -> nn.Module:
    return nn.Sequential(_GroupNorm(channels), nn.SiLU(inplace=True)) if norm else nn.SiLU()


class _Block(nn.Module):
    def __init__(self, narrow: int, wide: int, norm: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _activation(narrow, norm),
            nn.Conv2d(narrow, wide, 3, padding=1),
            _activation(wide, norm),
            nn.Conv2d(wide, wide, 3, padding=1),
        )
        self.skip = nn.Identity() if narrow == wide else nn.Conv2d(narrow, wide, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.skip(x))


class _Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _GroupNorm(channels)
        self.qkv, self.out = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        pixels = rearrange(self.norm(x), "b c h w -> b 1 (h w) c")
        mixed = self.out(F.scaled_dot_product_attention(*self.qkv(pixels).chunk(3, dim=-1)))
        return x + rearrange(mixed, "b 1 (h w) c -> b c h w", h=x.shape[2])


def autoencoder(
    widths: Sequence[int], blocks: int, channels: int, norm: bool, attention: bool
) -> tuple[nn.Sequential, nn.Sequential]:
    """(B, 3, H, W) to (B, channels, H / s, W / s) and back, where s is 2 ** (len(widths) - 1)."""
    deep, last = widths[-1], len(widths) - 1

    def level(index: int, before: int, count: int) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for number in range(count):
            layers.append(_Block(widths[index] if number else before, widths[index], norm))
            layers += [_Attention(deep)] if attention and index == last else []
        return layers

    def middle() -> list[nn.Module]:
        return [*level(last, deep, 1), _Block(deep, deep, norm)]

    encoder = nn.Sequential(nn.Conv2d(3, widths[0], 3, padding=1))
    for index, width in enumerate(widths):
        encoder.extend(level(index, widths[max(index - 1, 0)], blocks))
        encoder.extend([nn.Conv2d(width, width, 3, 2, 1)] if index < last else middle())
    encoder.extend([_activation(deep, norm), nn.Conv2d(deep, channels, 3, padding=1)])
    encoder.append(nn.Conv2d(channels, channels, 3, padding=1))

    decoder = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1))
    decoder.extend([nn.Conv2d(channels, deep, 3, padding=1), *middle()])
    for index in reversed(range(len(widths))):
        decoder.extend(level(index, widths[min(index + 1, last)], blocks + 1))
        decoder.extend([UpConv(widths[index], widths[index])] if index else [])
    decoder.extend([_activation(widths[0], norm), nn.Conv2d(widths[0], 3, 3, padding=1)])
    return encoder, decoder
