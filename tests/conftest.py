import os
from pathlib import Path

import pytest

from vstain.cli import main

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real test data in ../shared")
    return SHARED


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Gives its status, standard output and standard error."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny networks gain nothing from threads, and the test workers already fill the cores."""
    os.environ["OMP_NUM_THREADS"] = "1"
    # Staining a slide would shrink these kernel caches, and slow the training tests after it.
    os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = os.environ["LRU_CACHE_CAPACITY"] = "1024"
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def sections(tmp_path_factory):
    """A synthetic training set of eight 64 px pairs."""
    from vstain.synthetic import write_sections

    root = tmp_path_factory.mktemp("sections")
    write_sections(root, 8, side=64)
    return root
