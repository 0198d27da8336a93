"""Patch discriminators."""

from pydantic import PositiveInt
from torch import Tensor, nn

from vstain.components.layers import binomial_blur, small_xavier
from vstain.components.statistics import TileNorm
from vstain.contracts import Discriminator
from vstain.errors import VstainError
from vstain.registries import DISCRIMINATORS


class _BlurDown(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return binomial_blur(x, [1, 2, 1], stride=2)


def _levels(in_channels: int, width: int, layers: int, antialias: bool) -> nn.Sequential:
    """`layers` levels that halve the size, and one that keeps it."""
    levels = nn.Sequential()
    for index in range(layers + 1):
        out_channels, halve = width * min(2**index, 8), index < layers
        level = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 4, 2 if halve and not antialias else 1, 1),
            TileNorm() if index else nn.Identity(),
            nn.LeakyReLU(0.2, inplace=True),
            _BlurDown() if halve and antialias else nn.Identity(),
        )
        levels.append(level)
        in_channels = out_channels
    return levels


def _check_size(image: Tensor, least: int) -> None:
    if min(image.shape[2:]) < least:
        raise VstainError(
            f"The discriminator needs crops of at least {least} px, not {min(image.shape[2:])}. "
            "Raise data.crop, or lower its `layers`."
        )


@DISCRIMINATORS.register("patchgan")
class PatchGAN(Discriminator):
    """The PatchGAN of pix2pix, or with `antialias` that of CUT, which PRINTER uses.

    (B, C, H, W) to one map of about (B, 1, H / 2**layers, W / 2**layers).
    """

    def __init__(
        self,
        width: PositiveInt = 64,
        layers: PositiveInt = 3,
        antialias: bool = True,
        *,
        in_channels: int,
    ) -> None:
        super().__init__()
        self.levels = _levels(in_channels, width, layers, antialias)
        self.last = nn.Conv2d(width * min(2**layers, 8), 1, 4, padding=1)
        small_xavier(self)

    def forward(self, image: Tensor) -> list[Tensor]:
        _check_size(image, 3 * 2 ** (len(self.levels) - 1))
        return [self.last(self.levels(image))]


@DISCRIMINATORS.register("multiscale_patchgan")
class MultiScalePatchGAN(Discriminator):
    """PAINT's critic (section 4.3): a PatchGAN that also judges from its intermediate features.

    (B, C, H, W) to `layers` maps, from small patches to large.
    """

    def __init__(
        self, width: PositiveInt = 64, layers: PositiveInt = 3, *, in_channels: int
    ) -> None:
        super().__init__()
        self.levels = _levels(in_channels, width, layers, antialias=False)
        self.judges = nn.ModuleList(
            nn.Conv2d(width * min(2**index, 8), 1, 3, padding=1) for index in range(1, layers + 1)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        _check_size(image, 2 ** len(self.levels))
        x, maps = self.levels[0](image), []
        for index, judge in enumerate(self.judges, start=1):
            x = self.levels[index](x)
            maps.append(judge(x))
        return maps
