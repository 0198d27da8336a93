"""A whole run: check everything, train the stages in order, export the model."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from vstain import ranks
from vstain.files import PathLike, locked
from vstain.hardware import choose_device, keep_freed_memory
from vstain.recipe import listed, load_recipe
from vstain.registries import METRICS
from vstain.schema import Recipe
from vstain.stainer import Stainer
from vstain.training.borrowing import initialise, reuse_stage
from vstain.training.folder import RunFolder
from vstain.training.inputs import Inputs, align_pairs, aligned_splits, wants_aligning
from vstain.training.pace import Clock
from vstain.training.parts import Parts, plan_stages
from vstain.training.stage import Run, StageLoop, announce


def train(
    recipes: PathLike | Sequence[PathLike],
    data_root: PathLike | None = None,
    work_dir: PathLike | None = None,
    *,
    resume: bool = False,
    seed: int | None = None,
    max_steps: int | None = None,
    max_minutes: float | None = None,
    options: Mapping[str, Any] | None = None,
    started: float | None = None,
) -> Stainer:
    """Train as `vstain train` does, and give the model, which is also in `work_dir/model`.

    `max_minutes` counts from `started`, a reading of `time.monotonic`, or else from this call.
    """
    clock = Clock(started or time.monotonic())
    root = None if data_root is None else str(data_root)
    flags = {"data.root": root, "seed": seed, "max_steps": max_steps, "max_minutes": max_minutes}
    given = {key: value for key, value in flags.items() if value is not None}
    recipe = load_recipe(recipes, {**(options or {}), **given})
    if recipe.data.root:
        recipe.data.root = str(Path(recipe.data.root).expanduser().absolute())
    if work_dir is None:
        work_dir = Path("runs", "+".join(Path(name).stem for name in listed(recipes)))
    return train_recipe(recipe, RunFolder(Path(work_dir)), resume, clock)


def train_recipe(recipe: Recipe, folder: RunFolder, resume: bool, clock: Clock) -> Stainer:
    device = choose_device(recipe.device)
    keep_freed_memory()
    with ranks.joined(device), ExitStack() as held:
        recipe = ranks.on_first(partial(folder.admit, recipe, resume))
        parts = Parts(recipe).to(device)
        plan = plan_stages(recipe, parts)
        metrics = {k: METRICS.build({"type": k}, device=device) for k in recipe.validation.metrics}
        inputs, align = Inputs.find(recipe, parts.model), wants_aligning(recipe.data)
        if not align:
            inputs.load()
        run = Run(recipe, folder, parts, inputs, metrics, clock)
        # Every stage is built now, so a mistake in the last one does not wait for hours.
        loops = [StageLoop(run, name, *plan[name]) for name in plan]
        for part, source in recipe.init.items():
            run.total_steps = max(run.total_steps, initialise(parts, part, source, inputs))

        def claim() -> None:
            held.enter_context(locked(folder.path))
            folder.record(folder.admit(recipe, resume), inputs.splits)

        ranks.on_first(claim)
        announce(f"{inputs.describe()}\nTraining on {device} in {folder.path}.")
        if align:
            ranks.on_first(partial(align_pairs, inputs.splits, folder.pairs))
            inputs.splits = aligned_splits(inputs.splits, folder.pairs)
            inputs.load()
        while loops:
            _finish_stage(run, loops.pop(0), loops)

        model = parts.model.eval().requires_grad_(True)
        scores = {name: value for name, value in run.scores.items() if math.isfinite(value)}
        model.info = inputs.info.model_copy(update={"steps": run.total_steps, "validation": scores})
        ranks.on_first(partial(model.save_pretrained, folder.model))
        announce(f"The model is in {folder.model}.")
        return model


def _finish_stage(run: Run, loop: StageLoop, later: Sequence[StageLoop]) -> None:
    checkpoint = ranks.on_first(partial(run.folder.load, loop.name))
    if checkpoint:
        run.catch_up(checkpoint)
        if loop.is_finished(checkpoint):
            announce(f"Stage {loop.name}: finished at step {checkpoint['step']}.")
            return
    for stale in later:
        if moved := ranks.on_first(partial(run.folder.set_aside, stale.name)):
            announce(f"Stage {stale.name} will be trained again. Its checkpoint is now {moved}.")
    if source := loop.stage.reuse:
        theirs = reuse_stage(run.parts, loop.name, loop.trained, loop.ready, source, run.inputs)
        loop.step = theirs["step"]
        loop.seconds, _ = run.clock.read(loop.device)
        run.total_steps += loop.step
        loop.save({"weights": run.parts.state_dict()}, run.log_sizes, finished=True)
        announce(f"Stage {loop.name}: taken from {source}.")
        return
    rest = sum(other.stage.time_share for other in later if not other.stage.reuse)
    loop.train(checkpoint, loop.stage.time_share / (loop.stage.time_share + rest))
