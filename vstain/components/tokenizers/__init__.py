from vstain.components.tokenizers import fsq, vq

__all__ = ["fsq", "vq"]
