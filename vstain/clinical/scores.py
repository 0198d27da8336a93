"""H-score, Allred and the positive percentage, from the number of nuclei at each level."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vstain.colour import CUTS
from vstain.errors import VstainError

_NOT_NUCLEAR = re.compile(r"her2|cd\d+[a-z]?|pdl?1|egfr|ecad(herin)?|(pan)?ck\d*|epcam|ae1ae3")


def marker_key(name: str) -> str:
    """One spelling for `Ki-67`, `KI67` and `MIB-1`, and one for `HER2/neu` and `c-erbB-2`."""
    key = re.sub(r"[^a-z0-9]", "", name.lower())
    if "her2" in key or "erbb2" in key:
        return "her2"
    return {"mib1": "ki67", "pgr": "pr"}.get(key, key)


def check_nuclear(marker: str) -> None:
    if _NOT_NUCLEAR.fullmatch(marker_key(marker)):
        raise VstainError(
            f"{marker} stains the membrane or cytoplasm, so the DAB in nuclei does not score it. "
            "Use `vstain probe`, which predicts grades from image features."
        )


def count_levels(dab: ArrayLike, cuts: Sequence[float] = CUTS) -> list[int]:
    """How many of these DAB densities are at 0, 1+, 2+ and 3+. A cut belongs to the upper level."""
    if len(cuts) != 3 or not 0 < cuts[0] < cuts[1] < cuts[2] < np.inf:
        raise VstainError(f"Cuts are three rising DAB densities, such as 0.2,0.4,0.6; got {cuts}.")
    return np.bincount(np.digitize(np.asarray(dab), cuts), minlength=4).tolist()


def proportion_score(positive: int, total: int) -> int:
    """Allred's PS: 1 under 1 %, 2 up to 10 %, 3 up to a third, 4 under two thirds, then 5."""
    return (
        (positive > 0)
        + (100 * positive >= total)
        + (10 * positive > total)
        + (3 * positive > total)
        + (3 * positive >= 2 * total)
    )


def clinical_scores(levels: Sequence[int], total: int | None = None) -> dict[str, Any]:
    """The scores of `levels` nuclei at 0, 1+, 2+ and 3+. Without nuclei each is None.

    `total` replaces their sum as the denominator, as the H&E count does in PAINT's eq. 12. It is
    raised to the number of positive nuclei if need be, so that the scores keep their ranges.
    """
    _, weak, moderate, strong = map(int, levels)
    positive, weighted = weak + moderate + strong, weak + 2 * moderate + 3 * strong
    total = int(sum(levels) if total is None else total)
    if not total:
        return dict.fromkeys(("positive_percent", "h_score", "allred", "allred_ps", "allred_is"))
    total = max(total, positive)
    proportion = proportion_score(positive, total)
    intensity = int(weighted / positive + 0.5) if positive else 0
    return {
        "positive_percent": 100 * positive / total,
        "h_score": 100 * weighted / total,
        "allred": proportion + intensity,
        "allred_ps": proportion,
        "allred_is": intensity,
    }
