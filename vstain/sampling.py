"""Choosing tokens from a head's logits."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from vstain.contracts import Choose
from vstain.options import Options


def greedy(logits: Tensor) -> Tensor:
    return logits.max(-1).indices


class Sampling(Options):
    """Draw each token from the `top_k` likeliest that together have probability `top_p`."""

    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    temperature: PositiveFloat = 1.0
    seed: NonNegativeInt = 0

    def chooser(self) -> Choose:
        """A fresh stream of draws. A tile gets the same ones alone or in a batch."""
        generator = torch.Generator().manual_seed(self.seed)

        def choose(logits: Tensor) -> Tensor:
            most = min(self.top_k or logits.shape[-1], logits.shape[-1])
            best, tokens = (logits.float() / self.temperature).topk(most)
            chances = best.softmax(-1)
            chances = chances * (chances.cumsum(-1) - chances < self.top_p)
            cumulative = chances.cumsum(-1)
            draws = torch.rand(*logits.shape[1:-1], 1, generator=generator).to(logits.device)
            picked = (cumulative < draws * cumulative[..., -1:]).sum(-1, keepdim=True)
            return tokens.gather(-1, picked).squeeze(-1)

        return choose
