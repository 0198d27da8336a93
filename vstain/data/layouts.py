"""The folder layouts of the public sets, two plain folders, and a manifest."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from vstain.data import manifest as manifest
from vstain.data.pairs import Dataset, Pair, PairSet, Split
from vstain.errors import VstainError, some, unknown
from vstain.images import match_folders
from vstain.registries import DATASETS

SPLITS: tuple[Split, ...] = ("train", "val", "test")


def _child(folder: Path, name: str) -> Path:
    """The folder's child of that name in any case, whether or not there is one."""
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    return next((path for path in children if path.name.lower() == name.lower()), folder / name)


def _split_pairs(folders: Callable[[Split], tuple[Path, Path]]) -> list[Pair]:
    """The pairs of every split that has either of its two folders."""
    return [
        Pair(f"{split}/{name}", he, ihc, split=split)
        for split in SPLITS
        if any(folder.exists() for folder in folders(split))
        for name, (he, ihc) in match_folders(*folders(split)).items()
    ]


def _one_marker(found: Iterable[Path], marker: str | None, root: Path) -> Path:
    """The folder of the marker asked for, or the only one there is."""
    folders = {folder.name.lower(): folder for folder in found}
    if marker and marker.lower() not in folders:
        raise unknown(f"marker in {root}:", marker.lower(), folders)
    if not marker and len(folders) > 1:
        raise VstainError(
            f"{root} holds several markers ({some(sorted(folders))}). "
            "Choose one with --cfg-options data.marker=NAME."
        )
    return folders[marker.lower()] if marker else next(iter(folders.values()))


@DATASETS.register("bci")
class BCI(Dataset):
    """BCI (Liu et al. 2022): HER2, with the slide's grade in each name and no patient ids."""

    layout = "{HE,IHC}/{train,test}/00000_train_1+.png, or {train,val,test}/{HE,IHC}/"
    source = "https://bupt-ai-cz.github.io/BCI/"
    _NAME = re.compile(r"\d+_(?:train|val|test)_(0|[123]\+)")

    def matches(self, root: Path) -> bool:
        return any(self._NAME.fullmatch(p.stem) for p in _stain_folders(root, "train")[0].glob("*"))

    def read(self, root: Path) -> PairSet:
        pairs = [
            replace(pair, label=named[1] if (named := self._NAME.fullmatch(pair.he.stem)) else None)
            for pair in _split_pairs(lambda split: _stain_folders(root, split))
        ]
        return PairSet(pairs, "BCI (Liu et al. 2022)", "HER2", "non-commercial", 0.46)


def _stain_folders(root: Path, split: str) -> tuple[Path, Path]:
    """A split's H&E and IHC folders, whether the split is above or below the stain."""
    if _child(root, "HE").is_dir():
        return _child(root, "HE") / split, _child(root, "IHC") / split
    return _child(root / split, "HE"), _child(root / split, "IHC")


@DATASETS.register("ab")
class AB(Dataset):
    """pix2pix's layout: trainA, trainB, valA... A is the H&E."""

    layout = "{trainA,trainB,valA,valB,testA,testB}/, with the same names under A and B"

    def matches(self, root: Path) -> bool:
        return (root / "trainA").is_dir()

    def read(self, root: Path) -> PairSet:
        return PairSet(_split_pairs(lambda split: (root / f"{split}A", root / f"{split}B")))


@DATASETS.register("mist")
class MIST(Dataset):
    """MIST (Li et al. 2023): HER2, ER, PR or Ki67. A name's first field is taken as the patient."""

    layout = "<marker>/TrainValAB/{trainA,trainB,valA,valB}/*.jpg"
    source = "https://github.com/lifangda01/AdaptiveSupervisedPatchNCE"

    def __init__(self, *, marker: str | None) -> None:
        self.marker = marker

    def _markers(self, root: Path) -> list[Path]:
        near = [root.resolve(), root / "TrainValAB", *root.glob("*/TrainValAB")]
        return [f.resolve().parent for f in near if f.name == "TrainValAB" and f.is_dir()]

    def matches(self, root: Path) -> bool:
        return bool(self._markers(root))

    def read(self, root: Path) -> PairSet:
        folder = _one_marker(self._markers(root), self.marker, root)
        # The official held-out pairs are the test set, whether their folder says val or test.
        pairs = [
            replace(
                pair,
                patient=pair.he.stem.split("_")[0],
                split="train" if pair.split == "train" else "test",
            )
            for pair in AB().read(folder / "TrainValAB").pairs
        ]
        return PairSet(pairs, "MIST (Li et al. 2023)", folder.name, None, 0.4661)


@DATASETS.register("hit")
class HIT(Dataset):
    """HIT (Zhang et al. 2024): CD3 or PAX5, with no patient ids and no stated pixel size."""

    layout = "<marker>/<marker>_{trainA,trainB,testA,testB}/, as the four archives unzip"
    source = "https://huggingface.co/datasets/wzhang472/HIT"

    def __init__(self, *, marker: str | None) -> None:
        self.marker = marker

    def _markers(self, root: Path) -> list[Path]:
        """For each marker, the path that its folders' names start with."""
        found = (path for above in ("HIT/*/", "*/", "") for path in root.glob(above + "*_trainA"))
        return [f.with_name(f.name.removesuffix("_trainA")) for f in found if f.is_dir()]

    def matches(self, root: Path) -> bool:
        return bool(self._markers(root))

    def read(self, root: Path) -> PairSet:
        start = _one_marker(self._markers(root), self.marker, root)

        def unzipped(part: str) -> Path:
            folder = Path(f"{start}_{part}")
            return next((f for f in (folder / folder.name, folder / part) if f.is_dir()), folder)

        pairs = _split_pairs(lambda split: (unzipped(f"{split}A"), unzipped(f"{split}B")))
        return PairSet(pairs, "HIT (Zhang et al. 2024)", start.name, "non-commercial")


@DATASETS.register("ihc4bc")
class IHC4BC(Dataset):
    """IHC4BC (Akbarnejad et al. 2023): ER, PR, Ki67 or HER2, with patient ids and no split."""

    layout = "Images/{HandE,IHC}/<marker>/Patient_*/Subregion_*/xxx_case_region_row_column.jpg"
    source = "https://ihc4bc.github.io/"

    def __init__(self, *, marker: str | None) -> None:
        self.marker = marker

    def _images(self, root: Path) -> Path:
        return root / "Images" if (root / "Images").is_dir() else root

    def matches(self, root: Path) -> bool:
        return any(self._images(root).glob("HandE/*/Patient_*"))

    def read(self, root: Path) -> PairSet:
        images = self._images(root)
        he = _one_marker((f.parent for f in images.glob("HandE/*/Patient_*")), self.marker, root)
        pairs = [
            Pair(name, *paths, patient=name.split("/")[0].split("_")[-1])
            for name, paths in match_folders(he, images / "IHC" / he.name).items()
        ]
        return PairSet(pairs, "IHC4BC (Akbarnejad et al. 2023)", he.name, "CC BY-NC-SA 4.0")


@DATASETS.register("folders")
class Folders(Dataset):
    """Any two folders of images with matching names, given relative to the root or in full."""

    layout = "{HE,IHC}/, with the same names in both, alone or with train, val and test folders"

    def __init__(self, he: str = "HE", ihc: str = "IHC") -> None:
        self.he, self.ihc = he, ihc

    def matches(self, root: Path) -> bool:
        return _child(root, self.he).is_dir() or _child(root / "train", self.he).is_dir()

    def read(self, root: Path) -> PairSet:
        if not _child(root, self.he).is_dir():
            return PairSet(
                _split_pairs(lambda s: (_child(root / s, self.he), _child(root / s, self.ihc)))
            )
        matched = match_folders(_child(root, self.he), _child(root, self.ihc))
        return PairSet(
            [
                Pair(
                    name, *paths, split=next((s for s in SPLITS if name.startswith(f"{s}/")), None)
                )
                for name, paths in matched.items()
            ]
        )
