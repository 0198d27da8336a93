"""Frozen pretrained networks from the Hugging Face Hub, shared by losses and metrics."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import nn

from vstain.errors import VstainError

VGG16 = "vgg16.tv_in1k"


def pretrained(name: str, **options: Any) -> Any:
    """A frozen timm model with its trained weights. There is no fallback to random ones."""
    import timm

    try:
        with torch.random.fork_rng(devices=[]):
            network = timm.create_model(name, pretrained=True, **options)
    except Exception as error:
        raise VstainError(
            f"Could not load the pretrained weights {name!r} from the Hugging Face Hub ({error}). "
            "Run once with network access, or leave out the loss or metric that needs them."
        ) from error
    return network.eval().requires_grad_(False)


@cache
def lpips_vgg(device: torch.device) -> nn.Module:
    """LPIPS v0.1 on VGG16. Takes two (B, 3, H, W) images in [-1, 1] and gives (B, 1, 1, 1)."""
    import lpips

    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore", UserWarning)  # lpips uses torchvision's old arguments
        network = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    trained = pretrained(VGG16).state_dict()
    network.net.load_state_dict(
        {key: trained["features." + key.split(".", 1)[1]] for key in network.net.state_dict()}
    )
    return network.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)
