from collections.abc import Sequence

import torch
from einops import rearrange
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from vstain.components.layers import small_xavier
from vstain.errors import unknown
from vstain.hardware import full_precision
from vstain.registries import LOSSES
from vstain.stainer import Stainer
from vstain.training.losses.base import Loss
from vstain.training.step import Step, ViewName


@LOSSES.register("patchnce")
class PatchNCE(Loss):
    """CUT's patchwise contrastive loss, which is PRINTER's content term (eq. 7).

    At each of the translator's `taps` (by default all), a patch of the view's prediction must pick
    out the same patch of its target from among the others. `focal` is PPT's weighting, and
    `symmetric` adds the term with the two images exchanged.
    """

    def __init__(
        self,
        view: ViewName = "content",
        taps: Sequence[str] = (),
        patches: PositiveInt = 256,
        width: PositiveInt = 256,
        temperature: PositiveFloat = 0.07,
        focal: bool = False,
        symmetric: bool = False,
        *,
        model: Stainer,
    ) -> None:
        super().__init__()
        channels = model.translator.taps
        self.projectors = nn.ModuleDict()
        for tap in taps or channels:
            if tap not in channels:
                raise unknown(
                    f"tap of {model.spec.translator['type']!r} in patchnce:", tap, channels
                )
            self.projectors[tap] = nn.Sequential(
                nn.Linear(channels[tap], width), nn.ReLU(), nn.Linear(width, width)
            )
        small_xavier(self)
        self.view, self.patches, self.temperature = view, patches, temperature
        self.focal, self.symmetric = focal, symmetric

    def forward(self, step: Step) -> Tensor:
        view, taps = step.view(self.view), list(self.projectors)
        both = step.features(view.prediction, taps), step.features(view.target, taps)
        terms = []
        for tap, projector in self.projectors.items():
            pixels = [rearrange(maps[tap], "b c h w -> b (h w) c") for maps in both]
            spots = torch.randperm(pixels[0].shape[1], generator=step.generator)[: self.patches]
            spots = spots.to(pixels[0].device)
            with full_precision(spots):
                query, key = (
                    F.normalize(projector(p.index_select(1, spots).float()), dim=-1, eps=1e-7)
                    for p in pixels
                )
                term = self.contrast(query, key.detach())
                terms.append(term + self.contrast(key, query.detach()) if self.symmetric else term)
        return torch.stack(terms).mean()

    def contrast(self, query: Tensor, key: Tensor) -> Tensor:
        """Unit vectors (B, patches, width). The negatives are the image's other patches."""
        log_p = (query @ key.mT / self.temperature).log_softmax(-1).diagonal(dim1=1, dim2=2)
        return -(0.25 * (1 - log_p.exp()).square() * log_p if self.focal else log_p).mean()
