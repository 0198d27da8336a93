from collections.abc import Iterator

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from vstain.components.layers import Modulation, ReflectConv, Residual, UpConv, small_xavier
from vstain.components.statistics import TileNorm
from vstain.contracts import Features, Translator
from vstain.registries import TRANSLATORS


@TRANSLATORS.register("adain_resnet")
class AdaINResNet(Translator):
    """PRINTER's generator: a residual content encoder and an AdaIN decoder (eq. 3 and 4).

    (B, in, H, W) to a content of (B, width * 2**downs, H / 2**downs, W / 2**downs), and back.
    Taps: `input`, `stem_conv`, `stem`, `down1`..., `block1`... Without `norm` there is no
    instance norm, and the style scales and shifts the features as they are.
    """

    def __init__(
        self,
        width: PositiveInt = 64,
        downs: PositiveInt = 2,
        blocks: NonNegativeInt = 9,
        norm: bool = True,
        *,
        in_channels: int,
        out_channels: int,
        style_dim: int,
        to_image: bool,
    ) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(downs + 1)]
        deep, normalise = widths[-1], TileNorm if norm else nn.Identity
        stages: list[tuple[str, int, nn.Module]] = [
            ("input", in_channels, nn.Identity()),
            ("stem_conv", width, ReflectConv(in_channels, width, 7)),
            ("stem", width, nn.Sequential(normalise(), nn.ReLU(inplace=True))),
        ]
        for level, wide in enumerate(widths[1:], start=1):
            conv = nn.Conv2d(wide // 2, wide, 3, padding=1)
            down = nn.Sequential(conv, normalise(), nn.ReLU(inplace=True), nn.AvgPool2d(2))
            stages.append((f"down{level}", wide, down))
        for index in range(1, blocks + 1):
            first, second = ([ReflectConv(deep, deep, 3), normalise()] for _ in range(2))
            stages.append((f"block{index}", deep, Residual(*first, nn.ReLU(inplace=True), *second)))
        self.encoder = nn.ModuleDict({name: stage for name, _, stage in stages})

        self.ups = nn.ModuleList(UpConv(wide, wide // 2) for wide in widths[:0:-1])
        self.norms = nn.ModuleList(normalise() for _ in widths)
        self.styles = nn.ModuleList(Modulation(style_dim, wide) for wide in widths[::-1])
        self.last = ReflectConv(width, out_channels, 7)

        if norm:
            small_xavier(self.encoder)
        else:
            # Nothing rescales the signal, so the layers off the residual branches must keep it.
            trunk = [stage for *_, stage in stages if not isinstance(stage, Residual)]
            for layer in nn.ModuleList([*trunk, self.ups]).modules():
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

        # Without a norm before it, tanh can saturate on bright tiles and never recover.
        self.squash = to_image and norm
        self.taps = {name: channels for name, channels, _ in stages}
        self.multiple = 2**downs
        self.halo = 4 + self.multiple * (2 * blocks + 3)

    def features(self, x: Tensor) -> Iterator[Tensor]:
        for stage in self.encoder.values():
            x = stage(x)
            yield x

    def decode(self, features: Features, style: Tensor | None) -> Tensor:
        *_, x = features.values()
        x = self.styles[0](self.norms[0](x), style)
        for level, up in enumerate(self.ups, start=1):
            x = self.styles[level](self.norms[level](up(x)), style).relu_()
        x = self.last(x).float()
        return x.tanh() if self.squash else x
