from vstain.training.losses import adversarial, contrastive, perceptual, pixel, registration
from vstain.training.losses.base import Loss, PairwiseLoss

__all__ = [
    "Loss",
    "PairwiseLoss",
    "adversarial",
    "contrastive",
    "perceptual",
    "pixel",
    "registration",
]
