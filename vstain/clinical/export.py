"""Scored nuclei as a picture, a table and QuPath's GeoJSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vstain.clinical.cells import LEVEL_COLOURS, LEVEL_NAMES, Cells
from vstain.files import atomic
from vstain.images import Pixels
from vstain.tables import write_table

_CHUNK = 4096


def overlay(pixels: Pixels, cells: Cells, downsample: float = 1) -> Pixels:
    """The image, shrunk by `downsample`, with nuclei outlined in their level's colour.

    Where nuclei are too small to outline, each is a dot.
    """
    picture = Image.fromarray(pixels)
    draw, pixel = ImageDraw.Draw(picture), cells.mpp * downsample
    for nuclei, levels in _chunks(cells):
        small = cells.nuclei[nuclei].moved(1 / downsample)
        for shape, level in zip(
            small.outlines() if pixel < 2 else small.centres, levels, strict=True
        ):
            points, colour = shape.ravel().tolist(), LEVEL_COLOURS[level]
            if pixel < 2:
                draw.line(points + points[:2], colour, width=2 if pixel < 0.35 else 1)
            else:
                draw.point(points, colour)
    return np.array(picture)


def _chunks(cells: Cells) -> Iterator[tuple[slice, list[int]]]:
    levels = cells.levels()
    for start in range(0, len(levels), _CHUNK):
        yield slice(start, start + _CHUNK), levels[start : start + _CHUNK].tolist()


def _rows(cells: Cells) -> Iterator[tuple[Any, ...]]:
    """Each nucleus's outline, then its x, y, area, DAB density and level."""
    for chunk, levels in _chunks(cells):
        nuclei = cells.nuclei[chunk]
        columns = nuclei.outlines(), *nuclei.centres.T, nuclei.areas() * cells.mpp**2
        rounded = [column.astype(float).round(1).tolist() for column in columns]
        yield from zip(
            *rounded, cells.dab[chunk].astype(float).round(4).tolist(), levels, strict=True
        )


def write_cells(path: Path, cells: Cells) -> None:
    columns = "x_px", "y_px", "area_um2", "dab_od", "level"
    write_table(path, columns, (row[1:] for row in _rows(cells)))


def write_geojson(path: Path, cells: Cells) -> None:
    """Classified detections in full-resolution pixels, which QuPath takes by drag and drop."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","format_version":1,"features":[')
        for number, (outline, _, _, area, dab, level) in enumerate(_rows(cells)):
            feature = {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [outline + outline[:1]]},
                "properties": {
                    "objectType": "detection",
                    "classification": {"name": LEVEL_NAMES[level], "color": LEVEL_COLOURS[level]},
                    "measurements": {"DAB OD mean": dab, "Area µm^2": area},
                },
            }
            file.write(("," if number else "") + "\n" + json.dumps(feature, separators=(",", ":")))
        file.write("\n]}\n")
