from vstain.components.translators import resnet, unet

__all__ = ["resnet", "unet"]
