"""The `vstain` command. Each module holds its commands, and imports torch only once one runs."""

import sys
from collections.abc import Sequence

import typer

from vstain.errors import VstainError

app = typer.Typer(
    name="vstain",
    help="Virtual IHC stains from H&E images. Research use only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake, or the system's refusal, is one message and status 1."""
    try:
        app(arguments, prog_name="vstain")
    except (VstainError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
