"""The data in the package: `registry/`, which describes each method, and `recipes/`."""

import tomllib
from functools import cache
from pathlib import Path

from pydantic import Field

from vstain.options import Options


class Choice(Options):
    """Where the paper is silent, or it and its code disagree, what vstain does."""

    topic: str
    source: str
    ours: str


class Reported(Options):
    """Figures from the paper. They are never ours."""

    data: str
    protocol: str
    figures: dict[str, float]


class Method(Options):
    name: str
    summary: str
    paper: str
    code: str | None = None
    recipes: list[str]
    choices: list[Choice]
    reported: list[Reported]
    weights: dict[str, str] = Field(default_factory=dict)
    """The Hub repo of each recipe that has published weights."""


def shipped(name: str) -> Path:
    """A data folder: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


@cache
def methods() -> dict[str, Method]:
    return {
        path.stem: Method.check(tomllib.loads(path.read_text(encoding="utf-8")), str(path))
        for path in sorted(shipped("registry").glob("*.toml"))
    }
