"""An endless stream of augmented crops.

Sample n depends on the seed and on n alone. So a run resumes exactly from a count, and any number
of ranks see the same samples as one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from vstain.data.tiles import Tiles
from vstain.images import Pixels

Key = tuple[int, int]
"""A pair's index and orientation."""


@dataclass(frozen=True)
class Batch:
    pixels: Pixels
    """(B, side, side, 7), laid out as `read_tile` gives it."""
    keys: list[Key] | None
    """What names each sample, if all are whole tiles, which will come again."""


@lru_cache(maxsize=4)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, 0, epoch]).permutation(count).tolist()


@dataclass(frozen=True)
class Stream:
    tiles: Tiles
    side: int
    flips: bool
    seed: int

    def sample(self, number: int) -> tuple[Pixels, Key | None]:
        """The H&E, the IHC and the mask get the same crop, turn and mirroring."""
        epoch, place = divmod(number, len(self.tiles))
        index = _order(len(self.tiles), self.seed, epoch)[place]
        tile = self.tiles[index]
        spare = np.maximum(np.array(tile.shape[:2]) - self.side, 0)
        top, left = np.random.default_rng([self.seed, 1, number]).integers(spare + 1)
        crop = tile[top : top + self.side, left : left + self.side]
        if crop.shape[:2] != (self.side, self.side):
            glass = np.tile(np.array([255] * 6 + [0], dtype=np.uint8), (self.side, self.side, 1))
            glass[: crop.shape[0], : crop.shape[1]] = crop
            crop = glass
        # Each pair takes its eight orientations in turn, so a cache is full after eight epochs.
        orientation = (index + 3 * epoch) % 8 if self.flips else 0
        crop = np.rot90(crop[::-1] if orientation >= 4 else crop, orientation)
        return crop, None if spare.any() else (index, orientation)

    def batch(self, numbers: Sequence[int]) -> Batch:
        crops, keys = zip(*map(self.sample, numbers), strict=True)
        return Batch(np.stack(crops), list(keys) if all(keys) else None)
