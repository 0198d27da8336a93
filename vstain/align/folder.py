"""Claiming an output folder, so that nobody else's files are overwritten."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from vstain.errors import VstainError
from vstain.files import locked, write_text


def fingerprint(*parts: object) -> str:
    """Changes when any part does. A file stands for its place, size and time of change."""
    described = [
        (str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns)
        if isinstance(part, Path)
        else part
        for part in parts
    ]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:24]


@contextmanager
def claim(folder: Path, job: str, spare: Collection[str] = ()) -> Iterator[None]:
    """Hold a folder that is empty, or that the same `job` has written to.

    `spare` names what a failed job leaves, which is no reason to refuse the next one.
    """
    if folder.is_file():
        raise VstainError(f"{folder} is a file. Name a new or empty folder for the output.")
    folder.mkdir(parents=True, exist_ok=True)
    mark = folder / ".vstain-job"
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    if names and not (mark.is_file() and (mark.read_text() == job or names <= set(spare))):
        raise VstainError(
            f"{folder} holds other files, or results for other inputs or options. "
            "Choose a new or empty folder."
        )
    with locked(folder):
        write_text(mark, job)
        yield
