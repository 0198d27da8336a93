from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from vstain.components.heads.transformer import Cache, ScaleTransformer, cross_entropy
from vstain.contracts import Choose, Head, Result, Tokenizer
from vstain.registries import HEADS
from vstain.sampling import greedy


@HEADS.register("var")
class VAR(Head):
    """PAINT's next-scale transformer, started from the 3S-Map (eq. 9 to 11).

    The prior (B, C, h, w), shrunk to the first scale, is that scale's input, and its mean is the
    AdaLN condition. Each later scale's input is the latent of the tokens so far. The decoder is
    tuned on the likeliest tokens under `teacher` forcing, or on those of a `free` run.
    """

    def __init__(
        self,
        width: PositiveInt = 512,
        depth: PositiveInt = 8,
        heads: PositiveInt = 8,
        global_context: bool = True,
        decode: Literal["teacher", "free"] = "teacher",
        *,
        channels: int,
        scales: Sequence[int],
        vocabulary: int,
    ) -> None:
        super().__init__()
        self.transformer = ScaleTransformer(
            width, depth, heads, global_context, channels, scales, vocabulary
        )
        self.decode = decode

    def logits(self, prior: Tensor, tokens: list[Tensor], tokenizer: Tokenizer) -> list[Tensor]:
        """Every scale's logits in one pass, each given the true coarser `tokens`."""
        latents, total = {0: prior}, torch.zeros_like(prior)
        for scale, true in enumerate(tokens[:-1]):
            latents[scale + 1] = total = total + tokenizer.embed(true, scale)
        return self.transformer(latents, self.transformer.condition(prior))

    def forward(
        self, prior: Tensor, tokens: list[Tensor], mask: Tensor, tokenizer: Tokenizer
    ) -> Result:
        logits = self.logits(prior, tokens, tokenizer)
        with torch.no_grad():
            if self.decode == "free":
                latent = self.generate(prior, tokenizer, greedy)
            else:
                latent = tokenizer.dequantize([greedy(scores) for scores in logits])
        return Result(latent, cross_entropy(logits, tokens, mask))

    def generate(self, prior: Tensor, tokenizer: Tokenizer, choose: Choose) -> Tensor:
        condition, total = self.transformer.condition(prior), torch.zeros_like(prior)
        cache: Cache = {}
        for scale in range(len(tokenizer.scales)):
            (logits,) = self.transformer({scale: total if scale else prior}, condition, cache=cache)
            total = total + tokenizer.embed(choose(logits), scale)
        return total
