"""Taking weights from another run: single parts (`init`) or a finished stage (`reuse`)."""

from pathlib import Path

import torch

from vstain import hub
from vstain.errors import VstainError
from vstain.training.folder import Checkpoint, RunFolder
from vstain.training.inputs import digests
from vstain.training.parts import part_of
from vstain.training.stage import Run, StageLoop


def initialise(run: Run, part: str, source: str) -> None:
    """Start a part from a run, a model folder or a Hub repo."""
    path = Path(source)
    folder = path.parent if path.name == "model" else path
    if (folder / "recipe.json").is_file():
        checkpoint = RunFolder(folder).final_checkpoint()
        _refuse_leak(run, checkpoint, source)
        weights, steps = checkpoint["weights"], checkpoint["total_steps"]
    else:
        _, info, stored = hub.load(hub.locate(source))
        weights, steps = {f"model.{key}": value for key, value in stored.items()}, info.steps
    if not steps:
        raise VstainError(f"init.{part} names {source}, whose weights are untrained.")
    run.parts.load_part(part, weights, source)
    run.total_steps = max(run.total_steps, steps)


def reusable(run: Run, loop: StageLoop, source: str) -> Checkpoint:
    """The checkpoint of another run's finished stage of the same name, if this run may take it."""
    checkpoint = RunFolder(Path(source)).load(loop.name)
    if not checkpoint or not checkpoint["finished"]:
        raise VstainError(
            f"stages.{loop.name}.reuse names {source}, which has no finished stage {loop.name!r}."
        )
    if untrained := set(loop.trained) - set(checkpoint["ready"]):
        raise VstainError(f"The stage {loop.name!r} of {source} did not train {min(untrained)}.")
    if checkpoint["downsample"] != run.inputs.info.downsample:
        raise VstainError(f"{source} was trained at another scale. Give data.resize as it had.")
    _refuse_leak(run, checkpoint, source)
    return checkpoint


def reuse_stage(run: Run, loop: StageLoop, source: str) -> None:
    """Take the parts that the other run's stage trained, and record the stage as finished."""
    checkpoint = reusable(run, loop, source)
    for part in loop.trained:
        run.parts.load_part(part, checkpoint["weights"], source)
    state = run.parts.state_dict()
    # A translator or a head means nothing beside other tokenizers than its own.
    for part in sorted(loop.ready - {"registration"}) if "translator" in loop.ready else ():
        ours, theirs = part_of(state, part), part_of(checkpoint["weights"], part)
        if any(k not in theirs or not torch.equal(ours[k].cpu(), theirs[k]) for k in ours):
            raise VstainError(
                f"The stage {loop.name!r} of {source} was trained with another {part}. "
                f"Reuse the stage that trains {part} from there too."
            )
    loop.step, (loop.seconds, _) = checkpoint["step"], run.clock.read(loop.device)
    run.total_steps += loop.step
    loop.save({"weights": state}, run.log_sizes, finished=True)


def _refuse_leak(run: Run, checkpoint: Checkpoint, source: str) -> None:
    splits = run.inputs.splits
    held_out = set(digests(pair.he for pair in splits.val + splits.test)) - run.seen
    if leaked := held_out.intersection(checkpoint["seen"]):
        raise VstainError(
            f"{source} was trained on {len(leaked)} of the images that this run holds out. "
            "Take weights from a run with the same fold and split."
        )
    run.seen.update(checkpoint["seen"])
