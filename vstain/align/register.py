"""`register`: from two slides to a transform, a warped slide and pictures to judge them by."""

from pathlib import Path

import numpy as np

from vstain.align.folder import claim, fingerprint
from vstain.align.pixels import overlay
from vstain.align.points import read_points
from vstain.align.section import Section, read_section
from vstain.align.slides import Registration, register_sections
from vstain.align.transform import FORMAT_VERSION, Transform
from vstain.align.warping import Patch, write_warped
from vstain.errors import VstainError
from vstain.files import PathLike, write_json
from vstain.images import FORMATS, Pixels, write_image
from vstain.slide.reader import TIFF_SUFFIXES, Slide, open_slide
from vstain.slide.tissue import glass_colour

_OF_FAILURE = ("registration.json", "overlay.png")
_OUTPUTS = (*_OF_FAILURE, "transform.json", "points.csv", "warped.png", "warped.ome.tif")


def register(
    fixed: PathLike,
    moving: PathLike,
    out: PathLike,
    *,
    points: PathLike | None = None,
    fixed_mpp: float | None = None,
    moving_mpp: float | None = None,
    stiff: bool = False,
    warp: bool = True,
) -> Registration:
    """Register `moving` onto `fixed`, each a slide or a plain image, with the results in `out`.

    Args:
        points: a CSV of X and Y in the moving image, to be mapped into the fixed one.
        fixed_mpp, moving_mpp: override the files' µm/px. Without both, the scale is searched for.
        stiff: keep the shapes of cells, at the cost of following vessels and ducts less closely.
        warp: whether to write the warped slide, which for a whole slide takes the longest.

    Raises:
        VstainError: if the sections cannot be registered. `out` then has the overlay to show why.
    """
    out = Path(out)
    table = read_points(Path(points)) if points else None
    inputs = [Path(path).resolve() for path in (fixed, moving, points) if path]
    if mine := [path for path in inputs if path.parent == out.resolve() and path.name in _OUTPUTS]:
        raise VstainError(f"{mine[0]} would be overwritten. Choose another output folder.")
    with (
        open_slide(fixed, fixed_mpp) as ours,
        open_slide(moving, moving_mpp) as theirs,
        claim(out, fingerprint("register", *map(str, inputs[:2])), _OF_FAILURE),
    ):
        sections = read_section(ours), read_section(theirs)
        result = register_sections(*sections, pixel_ratio(ours, theirs), stiff)
        transform = result.transform
        unchanged = not result.failure and _is_saved(transform, out / "transform.json")
        for name in _OF_FAILURE if unchanged else _OUTPUTS:
            (out / name).unlink(missing_ok=True)
        warped = warped_section(*sections, theirs, transform)
        write_image(out / "overlay.png", picture(sections[0].pixels, warped))
        if not result.failure:
            transform.save(out / "transform.json")
            if table:
                table.write(out / "points.csv", transform.to_fixed(table.places))
            if warp:
                suffix = ours.path.suffix.lower()
                plain = suffix in FORMATS and suffix not in TIFF_SUFFIXES and not ours.mpp
                path = out / ("warped.png" if plain else "warped.ome.tif")
                job = fingerprint(
                    *inputs[:2], transform.matrix.tobytes(), transform.nodes.tobytes()
                )
                write_warped(ours, theirs, transform, glass_colour(sections[1].pixels), path, job)
        write_json(out / "registration.json", {"format_version": FORMAT_VERSION} | summary(result))
    require_success(result, ours, theirs, out / "overlay.png")
    return result


def _is_saved(transform: Transform, path: Path) -> bool:
    """Whether the file holds this transform, to a twentieth of a pixel."""
    try:
        saved = Transform.load(path)
    except (VstainError, OSError):
        return False
    xs, ys = np.linspace(transform.corners[0], transform.corners[1], 256).T
    return np.allclose(saved.grid(xs, ys), transform.grid(xs, ys), rtol=0, atol=0.05)


def pixel_ratio(fixed: Slide, moving: Slide) -> float | None:
    return fixed.mpp / moving.mpp if fixed.mpp and moving.mpp else None


def warped_section(fixed: Section, moving: Section, slide: Slide, transform: Transform) -> Pixels:
    """The moving section, read from `slide`, on the fixed one's grid."""
    height, width = fixed.pixels.shape[:2]
    patch = Patch(slide, transform, (fixed.x, fixed.y, width, height), fixed.downsample)
    return patch.sample(glass_colour(moving.pixels))[0]


def picture(fixed: Pixels, warped: Pixels) -> Pixels:
    """Two sections on one grid, and their overlay."""
    height, width = fixed.shape[:2]
    panels = [fixed, warped, overlay(fixed, warped)]
    return np.concatenate(panels, axis=0 if width > 2 * height else 1)


def summary(result: Registration) -> dict[str, object]:
    transform = result.transform
    return {
        "success": not result.failure,
        "failure": result.failure or None,
        "quality": round(result.quality, 3),
        "matched": round(result.matched, 3),
        "rotation": round(transform.rotation, 1),
        "mirrored": transform.mirrored,
        "scale": round(transform.scale, 4),
    }


def require_success(result: Registration, fixed: Slide, moving: Slide, shown: Path) -> None:
    if result.failure:
        sizes = (
            f", at {fixed.mpp:.3g} and {moving.mpp:.3g} µm/px" if fixed.mpp and moving.mpp else ""
        )
        raise VstainError(
            f"Registration of {moving.path} onto {fixed.path} failed: {result.failure}. "
            f"Check that they are sections of one block{sizes}. The best attempt is in {shown}."
        )
