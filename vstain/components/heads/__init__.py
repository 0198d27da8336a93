from vstain.components.heads import next_scale, parallel

__all__ = ["next_scale", "parallel"]
