import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vstain import ranks
from vstain.hardware import full_precision


class StyleEncoder(nn.Module):
    """PRINTER's style encoder: an IHC image (B, 3, H, W) to a unit vector (B, dim).

    All IHC images look much alike to a young network, so their vectors would point one way and no
    prototype could tell them apart. Two things spread them: the image's mean colour and contrast
    join the learned features, and each input of the last layer is standardised over recent images.
    """

    mean: Tensor
    variance: Tensor
    seen: Tensor

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv2d(3, width, 7, padding=3),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 2 * width, 4, 2, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(2 * width, 4 * width, 4, 2, 1),
            nn.ReLU(inplace=True),
        )
        self.from_features = nn.Linear(4 * width, dim, bias=False)
        self.from_colour = nn.Linear(6, dim, bias=False)
        self.register_buffer("mean", torch.zeros(4 * width + 6))
        self.register_buffer("variance", torch.ones(4 * width + 6))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, image: Tensor) -> Tensor:
        features = self.convs(image).mean((2, 3), dtype=torch.float32)
        with full_precision(image):
            pooled = torch.cat([features, *torch.std_mean(image.float(), (2, 3))], dim=1)
            if self.training:
                self._observe(ranks.concatenate(pooled))
            pooled = (pooled - self.mean) * (self.variance + 1e-4).rsqrt()
            style = self.from_features(pooled[:, :-6]) + self.from_colour(pooled[:, -6:])
            return F.normalize(style, eps=1e-2)

    def _observe(self, pooled: Tensor) -> None:
        self.seen += len(pooled)
        rate = (len(pooled) / self.seen).clamp_min(0.02)
        self.mean.lerp_(pooled.mean(0), rate)
        self.variance.lerp_((pooled - self.mean).square().mean(0), rate)
