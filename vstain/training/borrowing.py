"""Taking weights from another run: single parts (`init`) or a finished stage (`reuse`)."""

from collections.abc import Collection
from pathlib import Path

import torch

from vstain import hub
from vstain.errors import VstainError
from vstain.training.folder import Checkpoint, RunFolder
from vstain.training.inputs import Inputs
from vstain.training.parts import Parts, part_of


def initialise(parts: Parts, part: str, source: str, inputs: Inputs) -> int:
    """Start a part from a run, a model folder or a Hub repo. Gives the steps behind it."""
    if (Path(source) / "recipe.json").is_file():
        checkpoint = RunFolder(Path(source)).final_checkpoint()
        _refuse_leak(checkpoint, source, inputs)
        weights, steps = checkpoint["weights"], checkpoint["total_steps"]
    else:
        _, info, stored = hub.load(hub.locate(source))
        weights, steps = {f"model.{key}": value for key, value in stored.items()}, info.steps
    if not steps:
        raise VstainError(f"init.{part} names {source}, whose weights are untrained.")
    parts.load_part(part, weights, source)
    return steps


def reuse_stage(
    parts: Parts, stage: str, trained: Collection[str], ready: set[str], source: str, inputs: Inputs
) -> Checkpoint:
    """Take the parts that another run's finished stage of the same name trained."""
    checkpoint = RunFolder(Path(source)).load(stage)
    if not checkpoint or not checkpoint["finished"]:
        raise VstainError(
            f"stages.{stage}.reuse names {source}, which has no finished stage {stage!r}."
        )
    if untrained := set(trained) - set(checkpoint["ready"]):
        raise VstainError(f"The stage {stage!r} of {source} did not train {min(untrained)}.")
    if checkpoint["downsample"] != inputs.info.downsample:
        raise VstainError(f"{source} was trained at another scale. Give data.resize as it had.")
    _refuse_leak(checkpoint, source, inputs)
    for part in trained:
        parts.load_part(part, checkpoint["weights"], source)
    # A translator or a head means nothing beside other tokenizers than its own.
    if "translator" in ready:
        for part in sorted(ready - {"registration"}):
            ours, theirs = (part_of(w, part) for w in (parts.state_dict(), checkpoint["weights"]))
            if any(k not in theirs or not torch.equal(ours[k].cpu(), theirs[k]) for k in ours):
                raise VstainError(
                    f"The stage {stage!r} of {source} was trained with another {part}. "
                    f"Reuse the stage that trains {part} from there too."
                )
    return checkpoint


def _refuse_leak(checkpoint: Checkpoint, source: str, inputs: Inputs) -> None:
    splits = inputs.splits
    unseen = set(inputs.patients(splits.val + splits.test)) - set(inputs.patients(splits.train))
    if leaked := unseen & set(checkpoint["patients"]):
        raise VstainError(
            f"{source} was trained on {len(leaked)} of the patients or pairs that this run holds "
            "out. Take weights from a run with the same fold and split."
        )
