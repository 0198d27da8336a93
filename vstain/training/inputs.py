"""From a recipe's `data` to the tiles that a run trains and validates on."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vstain.data.pairs import Pair, PairSet
from vstain.data.reading import read_pairs
from vstain.data.splits import Splits, make_splits
from vstain.data.tiles import Tiles, usual_side
from vstain.errors import VstainError, some
from vstain.info import ModelInfo
from vstain.network import Network
from vstain.schema import Data, Recipe


def split_pairs(data: Data, registered: Path) -> tuple[PairSet, Splits]:
    found = read_pairs(data.root, data.dataset, data.marker, data.patient_pattern)
    splits = make_splits(found.pairs, data.val_fraction, data.folds, data.fold, data.split_seed)
    return found, splits


def digest(names: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(names).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Inputs:
    splits: Splits
    train: Tiles
    val: Tiles
    info: ModelInfo

    @staticmethod
    def load(recipe: Recipe, model: Network, registered: Path) -> "Inputs":
        data = recipe.data
        found, splits = split_pairs(data, registered)
        side = usual_side(splits.train)
        shrunk = min(side, data.resize or side)
        info = ModelInfo(
            method=recipe.method,
            marker=found.marker,
            data=data.name or found.name,
            licence=data.licence or found.licence,
            mpp=data.mpp or found.mpp,
            downsample=side / shrunk,
            tile_size=crop_side(data, model, shrunk),
        )
        watched = splits.val[:: -(-len(splits.val) // recipe.validation.max_pairs) or 1]
        room = data.cache_gb * 2**30
        return Inputs(
            splits,
            Tiles(splits.train, info.downsample, 0.9 * room),
            Tiles(watched, info.downsample, 0.1 * room),
            info,
        )

    def patients(self, pairs: Iterable[Pair]) -> list[str]:
        """Digests of who is among `pairs`, by which another run can tell that it shares none."""
        return sorted({digest([self.info.data or "", p.patient or p.name]) for p in pairs})

    def describe(self) -> str:
        splits, info = self.splits, self.info
        lines = [
            f"{len(splits.train)} training, {len(splits.val)} validation and {len(splits.test)} "
            f"test pairs, shrunk {info.downsample:g} times, in crops of {info.tile_size} px."
        ]
        if shared := splits.shared_patients():
            lines.append(
                f"Warning: the given split trains on and also holds out the patients {some(shared)}"
                ", which flatters the figures. For a split by patient, set data.fold."
            )
        if not splits.train[0].patient:
            lines.append("The pairs have no patient ids, so they are split one by one.")
        return "\n".join(lines)


def crop_side(data: Data, model: Network, tile: int) -> int:
    if not (tokenizer := model.target_tokenizer):
        return max(min(data.crop or tile, tile), 32) // model.grid * model.grid or model.grid
    if data.crop and data.crop != model.window:
        raise VstainError(
            f"data.crop={data.crop} gives a latent grid of {data.crop / tokenizer.stride:g} at "
            f"stride {tokenizer.stride}, but the last of target_tokenizer.scales is "
            f"{tokenizer.scales[-1]}. Make them equal."
        )
    return tokenizer.stride * tokenizer.scales[-1]
