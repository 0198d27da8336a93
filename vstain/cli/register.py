"""`vstain register`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vstain.cli.app import app


@app.command()
def register(
    fixed: Annotated[Path, Argument(help="The slide or image that stays put, usually the H&E.")],
    moving: Annotated[Path, Argument(help="Another section: turned, mirrored or at any scale.")],
    out_dir: Annotated[Path, Argument(help="A new or empty folder.")],
    points: Annotated[
        Path | None, Option(help="A CSV of X and Y in MOVING, mapped to OUT_DIR/points.csv.")
    ] = None,
    fixed_mpp: Annotated[float | None, Option(help="Override FIXED's µm per pixel.")] = None,
    moving_mpp: Annotated[float | None, Option(help="Override MOVING's µm per pixel.")] = None,
    stiff: Annotated[
        bool, Option("--stiff", help="Keep the shapes of cells; follow vessels less closely.")
    ] = False,
    warp: Annotated[bool, Option(help="Write the warped slide.")] = True,
) -> None:
    """Register one section onto another, with no landmarks."""
    from vstain.align.register import register as run
    from vstain.hardware import keep_freed_memory

    keep_freed_memory()
    sizes = {"fixed_mpp": fixed_mpp, "moving_mpp": moving_mpp}
    result = run(fixed, moving, out_dir, points=points, stiff=stiff, warp=warp, **sizes)
    found = result.transform
    print(
        f"Registered with quality {result.quality:.2f}: {'mirrored, ' * found.mirrored}"
        f"turned {round(found.rotation)} degrees, scale {found.scale:.3f}. "
        f"See {out_dir / 'overlay.png'}."
    )
