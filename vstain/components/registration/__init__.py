from vstain.components.registration import affine, voxelmorph

__all__ = ["affine", "voxelmorph"]
