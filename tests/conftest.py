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
