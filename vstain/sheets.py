"""Pictures side by side."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from vstain.images import Pixels

_GAP, _LINE = 4, 24


def sheet(titles: Sequence[str], rows: Sequence[Sequence[Pixels]], caption: str = "") -> Pixels:
    """A grid of images under their columns' titles. Each shows its top left corner, unscaled."""
    side = min(512, max(128, *(max(image.shape[:2]) for row in rows for image in row)))
    pitch = side + _GAP
    height = _LINE * (1 + len(caption.splitlines())) + pitch * len(rows)
    page = Image.new("RGB", (pitch * len(titles) + _GAP, height), "white")
    draw = ImageDraw.Draw(page)
    for column, title in enumerate(titles):
        left = _GAP + column * pitch
        draw.text((left, _GAP), title, "black", font_size=15)
        for line, row in enumerate(rows):
            page.paste(Image.fromarray(row[column][:side, :side]), (left, _LINE + line * pitch))
    draw.text((_GAP, _LINE + pitch * len(rows)), caption, "black", font_size=15, spacing=8)
    return np.array(page)
