from vstain.components.style import plain, prototypes

__all__ = ["plain", "prototypes"]
