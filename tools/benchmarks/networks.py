"""Seconds to stain a tile with a recipe's model, and to make one update of each of its stages.

    python tools/benchmarks/networks.py printer --stain 512 --train 256

Each is timed with the default arithmetic and in float32. `--against-stain` and `--against-train`
are commands that print another program's seconds for the same job; they run straight after ours.
"""

import argparse
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from vstain.cli.train import parse_options
from vstain.data.batches import Batch
from vstain.hardware import choose_device, keep_freed_memory
from vstain.recipe import load_recipe
from vstain.synthetic import draw_section
from vstain.training.cache import FrozenCache
from vstain.training.learner import Learner
from vstain.training.objective import Losses
from vstain.training.parts import Parts, plan_stages


def median_seconds(job: Callable[[], object], runs: int) -> float:
    """Both jobs end by reading a result, so a GPU has finished when they return."""
    seconds = []
    for _ in range(runs + 2):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def report(name: str, jobs: dict[str, float], against: str | None) -> None:
    if against:
        jobs["the other program"] = float(subprocess.check_output(shlex.split(against)).split()[-1])
    ours = jobs.pop("auto")
    others = (f"{key} {seconds:.3f} s ({seconds / ours:.1f}x)" for key, seconds in jobs.items())
    print(f"{name}: {ours:.3f} s", *others, sep="; ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--stain", type=int, metavar="SIDE")
    parser.add_argument("--train", type=int, metavar="SIDE")
    parser.add_argument("--against-stain", metavar="COMMAND")
    parser.add_argument("--against-train", metavar="COMMAND")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cfg-options", nargs="+", default=[])
    args = parser.parse_args()
    keep_freed_memory()
    recipe = load_recipe(args.recipes, parse_options(args.cfg_options))
    parts = Parts(recipe).to(choose_device(recipe.device))
    parts.model.info.steps = 1

    def both(job: Callable[[], object]) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for parts.model.precision in ("auto", "fp32"):
            seconds[parts.model.precision] = median_seconds(job, args.runs)
        return seconds

    if args.stain:
        stain = partial(parts.model.stain, draw_section(0, args.stain).he)
        report(f"stain {args.stain} px", both(stain), args.against_stain)
    for name, plan in plan_stages(recipe, parts).items() if args.train else ():
        stage, section = recipe.stages[name], draw_section(0, args.train)
        tile = np.dstack([section.he, section.ihc, np.ones_like(section.he[..., 0])])
        batch = Batch(np.stack([tile] * stage.batch_size), None)
        losses = Losses.build(stage.losses, parts.model)
        update = partial(
            Learner(stage, parts, *plan, losses, FrozenCache(0)).update, [batch], 1, 0, 1
        )
        report(
            f"update {name}, {stage.batch_size} x {args.train} px", both(update), args.against_train
        )


if __name__ == "__main__":
    main()
