"""`--report`: one self-contained HTML page about an evaluation."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, StrictUndefined
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image
from sklearn.manifold import TSNE
from torch import Tensor

from vstain.colour import CUTS, Floats, dab_density, white_point
from vstain.evaluation.measuring import Measurements
from vstain.evaluation.results import Result, result_table
from vstain.evaluation.samples import Sample
from vstain.files import write_text
from vstain.images import Pixels
from vstain.metrics.base import FeatureMetric
from vstain.metrics.dab import dab_maps

LOOKS = "report:looks"
_MOST_POINTS = 500
_DARKEST_DAB = 1.0
_COLOURS = {"Generated": "#d9822b", "Real": "#2b6cb0"}


def _looks(images: Tensor) -> Tensor:
    maps = dab_maps(images)
    red, green, blue = (images[..., ::2, ::2].cpu().long() // 32).flatten(2).unbind(1)
    counts = torch.stack([row.bincount(minlength=512) for row in 64 * red + 8 * green + blue])
    positive = (maps >= CUTS[0]).float().mean(1)
    return torch.column_stack([maps.mean(1), 100 * positive, (counts / red.shape[1]).sqrt()])


class Looks(FeatureMetric):
    """For the plots. Rows are (2, 514): mean DAB, positive area and a colour histogram."""

    pointwise = True
    extract = staticmethod(_looks)

    def compare(self, predicted: Tensor, real: Tensor) -> Tensor:
        return torch.stack([predicted, real], dim=1)


def write_report(
    path: Path, result: Result, samples: Sequence[Sample], size: int | None, taken: Measurements
) -> None:
    looks = taken.rows(("predicted", LOOKS)).numpy()
    deep = [key for key in result["higher_is_better"] if key.startswith(("fid", "kid"))]
    features = taken.rows(("predicted", deep[0])).numpy() if deep else looks[..., 2:]
    scored = [key for key in result["images"][0] if key in result["higher_is_better"]]
    ranking = min(
        scored,
        key=lambda key: ("_" in key and "lpips" not in key, "lpips" not in key),
        default=None,
    )
    if ranking:
        sign = -1 if result["higher_is_better"][ranking] else 1
        order = np.argsort([sign * row[ranking] for row in result["images"]], kind="stable")
    else:
        order = np.argsort(np.abs(looks[:, 0, 0] - looks[:, 1, 0]), kind="stable")
    places = {order[len(order) // 2]: "Median", order[-1]: "Worst", order[0]: "Best"}
    tiles = [
        _tile(places[index], samples[index], size, result["images"][index], scored)
        for index in order
        if index in places
    ]
    source = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    ramp = np.linspace(0, _DARKEST_DAB, 256)[None]
    page = template.render(
        result=result,
        table=result_table(result),
        ranking=ranking or "the error in mean DAB",
        tiles=tiles,
        ramp=_embedded(_heat(ramp)),
        darkest=_DARKEST_DAB,
        agreement=_agreement(*looks[..., 0].T),
        embedding=_embedding(features, "Inception features" if deep else "colour histograms"),
        areas=_areas(*looks[..., 1].T),
    )
    write_text(path, page)


def _data_url(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _embedded(pixels: Pixels) -> str:
    """Encoded afresh, so that none of the file's metadata reaches the page."""
    image, content = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((1024, 1024))
    image.save(content, "JPEG", quality=92, subsampling=0)
    return _data_url(content, "jpeg")


def _heat(density: Floats) -> Pixels:
    return colormaps["magma"](density / _DARKEST_DAB, bytes=True)[..., :3]


def _tile(
    place: str, sample: Sample, size: int | None, row: Result, scored: Sequence[str]
) -> dict[str, Any]:
    images, _ = sample.load(size)
    stains = images["predicted"], images["real"]
    valid = images["mask"][..., 0] > 0 if "mask" in images else None
    whites = [white_point(each if valid is None else each[valid][:, None]) for each in stains]
    return {
        "place": place,
        "name": sample.name,
        "scores": ", ".join(f"{key} {row[key]:.3f}" for key in scored[:6]),
        "he": _embedded(images["he"]) if "he" in images else None,
        "stains": [_embedded(pixels) for pixels in stains],
        "maps": [_embedded(_heat(dab_density(*each))) for each in zip(stains, whites, strict=True)],
    }


def _axes(title: str, x: str, y: str, figure: Figure, *place: int) -> Any:
    axes = figure.add_subplot(*place, title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _plotted(figure: Figure) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=140, metadata={"Software": None})
    return _data_url(content, "png")


def _agreement(generated: Floats, real: Floats) -> str:
    figure = Figure((10, 4), layout="constrained")
    dots: dict[str, Any] = {"s": 16, "alpha": 0.7, "color": _COLOURS["Real"], "linewidths": 0}
    axes = _axes("Mean DAB density of each image", "Real", "Generated", figure, 1, 2, 1)
    top = 1.05 * max(generated.max(), real.max(), 0.01)
    axes.plot([0, top], [0, top], color="grey", linewidth=1)
    axes.scatter(real, generated, **dots)
    axes = _axes("Bland-Altman", "Mean of the two", "Generated minus real", figure, 1, 2, 2)
    errors = generated - real
    axes.scatter((generated + real) / 2, errors, **dots)
    axes.axhline(errors.mean(), color="black", linewidth=1, label=f"Bias {errors.mean():+.3f}")
    if len(errors) > 1:
        reach = 1.96 * errors.std(ddof=1)
        for limit, label in ((reach, f"95 % limits ± {reach:.3f}"), (-reach, None)):
            axes.axhline(errors.mean() + limit, color="grey", ls="--", linewidth=1, label=label)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, -0.3), ncols=2, frameon=False)
    return _plotted(figure)


def _embedding(features: Floats, kind: str) -> str | None:
    """PRINTER's Figure 4, top row."""
    pairs = features[:: -(-len(features) // _MOST_POINTS)]
    points = np.concatenate([pairs[:, 0], pairs[:, 1]])
    if len(pairs) < 3 or not np.ptp(points, axis=0).any():
        return None
    placed = TSNE(perplexity=min(30, len(points) / 4), random_state=0).fit_transform(points)
    figure = Figure((5, 4), layout="constrained")
    axes = _axes(f"t-SNE of {kind}", "", "", figure, 1, 1, 1)
    for (label, colour), side, mark in zip(
        _COLOURS.items(), np.split(placed, 2), "xo", strict=True
    ):
        axes.scatter(*side.T, s=16, alpha=0.7, color=colour, marker=mark, label=label)
    axes.set(xticks=[], yticks=[])
    axes.legend()
    return _plotted(figure)


def _areas(generated: Floats, real: Floats) -> str:
    """PRINTER's Figure 4, bottom row."""
    figure = Figure((5, 4), layout="constrained")
    axes = _axes("Positive area", f"% of pixels with DAB ≥ {CUTS[0]}", "Images", figure, 1, 1, 1)
    count = int(np.clip(2 * len(real) ** 0.5, 5, 30))
    bins = np.linspace(0, max(generated.max(), real.max(), 1), count + 1)
    for (label, colour), areas in zip(_COLOURS.items(), (generated, real), strict=True):
        axes.hist(areas, bins, alpha=0.55, color=colour, label=label)
    axes.locator_params(axis="y", integer=True)
    axes.legend()
    return _plotted(figure)
