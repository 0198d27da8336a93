from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor

from vstain.components.heads.transformer import ScaleTransformer, cross_entropy
from vstain.contracts import Choose, Head, Result, Tokenizer
from vstain.registries import HEADS
from vstain.sampling import greedy


@HEADS.register("parallel")
class Parallel(Head):
    """Predicts the tokens of every scale at once from the prior: VAR without the autoregression.

    Each scale's input is the prior (B, C, h, w) at that size, and every token sees every other.
    """

    def __init__(
        self,
        width: PositiveInt = 512,
        depth: PositiveInt = 8,
        heads: PositiveInt = 8,
        global_context: bool = True,
        *,
        channels: int,
        scales: Sequence[int],
        vocabulary: int,
    ) -> None:
        super().__init__()
        self.transformer = ScaleTransformer(
            width, depth, heads, global_context, channels, scales, vocabulary
        )

    def _logits(self, prior: Tensor) -> list[Tensor]:
        latents = dict.fromkeys(range(len(self.transformer.scales)), prior)
        return self.transformer(latents, self.transformer.condition(prior), causal=False)

    def forward(
        self, prior: Tensor, tokens: list[Tensor], mask: Tensor, tokenizer: Tokenizer
    ) -> Result:
        logits = self._logits(prior)
        with torch.no_grad():
            latent = tokenizer.dequantize([greedy(scores) for scores in logits])
        return Result(latent, cross_entropy(logits, tokens, mask))

    def generate(self, prior: Tensor, tokenizer: Tokenizer, choose: Choose) -> Tensor:
        return tokenizer.dequantize([choose(scores) for scores in self._logits(prior)])
