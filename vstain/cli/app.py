"""The Typer application that the command modules add to."""

import typer

app = typer.Typer(
    name="vstain",
    help="Virtual IHC stains from H&E images. Research use only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
