"""The three ways in which a slide's stored pixels are reached: OpenSlide, tifffile and memory."""

import math
import threading
from collections import OrderedDict
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import openslide
import tifffile
from PIL import Image

from vstain.errors import VstainError
from vstain.images import Pixels, read_image

_MICRONS = {"nm": 1e-3, "µm": 1.0, "um": 1.0, "micron": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MICRONS |= {"μm": 1.0, "\\u00B5m": 1.0, "microns": 1.0}  # Greek mu, and ImageJ's spellings
_TAG_MICRONS = {2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}  # by TIFF ResolutionUnit
_LARGEST_STRIP = 2**31


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float


class Source(Protocol):
    levels: list[Level]
    """From full resolution down."""
    pixel_size: tuple[float, float] | None
    """µm/px across and down, as the file states it."""

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        """A region inside a level, in that level's pixels."""

    def origin(self, level: int, position: int) -> float:
        """Where a read that is asked to start at `position` really starts."""
        return position

    def close(self) -> None:
        return


class MemorySource(Source):
    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        self.levels = [Level(pixels.shape[1], pixels.shape[0], 1.0)]
        self.pixel_size: tuple[float, float] | None = None

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self._pixels[y : y + height, x : x + width]


class ScannerSource(Source):
    """A scanner's own format. It is cropped to the scanned bounds, as QuPath shows it."""

    def __init__(self, path: Path) -> None:
        self._slide = slide = openslide.OpenSlide(path)
        stated = slide.properties
        self._left, self._top = (int(stated.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        width = int(stated.get("openslide.bounds-width", slide.dimensions[0]))
        height = int(stated.get("openslide.bounds-height", slide.dimensions[1]))
        self.levels = [
            Level(max(1, int(width / factor)), max(1, int(height / factor)), factor)
            for factor in slide.level_downsamples
        ]
        across, down = (float(stated.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
        self.pixel_size = (across, down) if across else None

    def origin(self, level: int, position: int) -> float:
        # OpenSlide takes positions in whole full-resolution pixels.
        factor = self.levels[level].downsample
        return round(position * factor) / factor

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        factor = self.levels[level].downsample
        corner = self._left + round(x * factor), self._top + round(y * factor)
        return _on_glass(self._slide.read_region(corner, level, (width, height)))

    def close(self) -> None:
        self._slide.close()


class TiffSource(Source):
    """The largest image of a tiled, stripped or OME TIFF. Only what is asked for is decoded."""

    def __init__(self, path: Path, file: tifffile.TiffFile) -> None:
        self._path, self._file = path, file
        series = _largest(file)
        self._pages = [level.keyframe for level in series.levels]
        first = self._pages[0]
        if first.samplesperpixel < 3:
            raise VstainError(
                f"{path} has separate grey channels, like a greyscale or fluorescence image. "
                "vstain needs a colour bright-field image. If the channels are the red, green and "
                "blue of one, export it as one RGB image (in Fiji: Image > Type > RGB Color)."
            )
        if series.size != first.size:
            raise VstainError(f"{path} is a stack of planes {series.shape}. Export one of them.")
        if first.dtype not in (np.uint8, np.uint16) or first.samplesperpixel > 4:
            raise VstainError(
                f"{path} has {first.samplesperpixel} channels of {first.dtype}. "
                "Export it as 8-bit or 16-bit RGB."
            )
        if not first.is_memmappable and math.prod(first.chunks) > _LARGEST_STRIP:
            raise VstainError(f"{path} has compressed strips of over 2 GB. Save it with tiles.")
        for page in self._pages:
            if np.add(page.dataoffsets, page.databytecounts).max() > file.filehandle.size:
                raise VstainError(f"{path} is cut short. Copy it again.")
        self.levels = [
            Level(page.imagewidth, page.imagelength, _downsample(first, page))
            for page in self._pages
        ]
        self.pixel_size = _tiff_pixel_size(file, first)
        self._decoders = [page.decode for page in self._pages]
        self._lock = threading.Lock()
        self._cache: OrderedDict[tuple[int, int], Any] = OrderedDict()
        self._capacity = 0

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        page = self._pages[level]
        if page.is_memmappable:
            kind = self._file.byteorder + page.dtype.char
            stored = np.memmap(self._path, kind, "r", page.dataoffsets[0], page.shaped)
            planes = np.array(stored[:, 0, y : y + height, x : x + width], page.dtype)
        else:
            planes = self._assemble(level, x, y, width, height)
        pixels = planes[0] if len(planes) == 1 else np.concatenate(list(planes), axis=2)
        if pixels.dtype == np.uint16:
            pixels = (pixels >> 8).astype(np.uint8)
        return _on_glass(Image.fromarray(pixels)) if pixels.shape[2] == 4 else pixels

    def _assemble(self, level: int, x: int, y: int, width: int, height: int) -> Any:
        page = self._pages[level]
        count, *_, samples = page.shaped
        tall = page.tilelength or page.rowsperstrip
        wide = page.tilewidth or page.imagewidth
        down, across = math.ceil(page.imagelength / tall), math.ceil(page.imagewidth / wide)
        rows = range(y // tall, math.ceil((y + height) / tall))
        columns = range(x // wide, math.ceil((x + width) / wide))
        # Room for more than one read, so that the next along a row finds its strips decoded.
        self._capacity = max(self._capacity, count * len(rows) * len(columns) * 5 // 4)
        planes = np.full((count, height, width, samples), np.iinfo(page.dtype).max, page.dtype)
        for plane, row, column in product(range(count), rows, columns):
            segment = self._segment(level, (plane * down + row) * across + column)
            if segment is not None:
                top, left = row * tall - y, column * wide - x
                part = segment[0, max(0, -top) : height - top, max(0, -left) : width - left]
                top, left = max(0, top), max(0, left)
                planes[plane, top : top + part.shape[0], left : left + part.shape[1]] = part
        return planes

    def _segment(self, level: int, index: int) -> Any:
        """A decoded tile or strip, or None where the file leaves it out."""
        page, key = self._pages[level], (level, index)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
            self._file.filehandle.seek(page.dataoffsets[index])
            data = self._file.filehandle.read(page.databytecounts[index])
        segment = self._decoders[level](data or None, index, jpegtables=page.jpegtables)[0]
        with self._lock:
            self._cache[key] = segment
            while len(self._cache) > self._capacity:
                self._cache.popitem(last=False)
        return segment

    def close(self) -> None:
        self._cache.clear()
        self._file.close()


def open_tiff(path: Path) -> Source:
    """Palette, CMYK, turned and non-JPEG YCbCr files are read whole, as plain images are."""
    file = tifffile.TiffFile(path)
    try:
        page = _largest(file).keyframe
        kinds = tifffile.PHOTOMETRIC
        direct = page.photometric in (kinds.RGB, kinds.MINISBLACK) or (
            # Only the JPEG decoder turns YCbCr into RGB.
            page.photometric == kinds.YCBCR
            and page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
            and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        )
        if direct and page.tags.valueof("Orientation", 1) == 1:
            return TiffSource(path, file)
        source = MemorySource(read_image(path))
        source.pixel_size = _tiff_pixel_size(file, page)
    except BaseException:
        file.close()
        raise
    file.close()
    return source


def _largest(file: tifffile.TiffFile) -> Any:
    if not file.series:
        raise ValueError("it holds no image")
    return max(file.series, key=lambda one: one.keyframe.imagewidth * one.keyframe.imagelength)


def _downsample(first: Any, page: Any) -> float:
    """A level's size is rounded, so a whole factor that explains it is the true one."""
    sizes = [(first.imagewidth, page.imagewidth), (first.imagelength, page.imagelength)]
    full, reduced = max(sizes)
    for whole in (2 ** round(math.log2(full / reduced)), round(full / reduced)):
        if all(abs(large / whole - small) < 1 for large, small in sizes):
            return float(whole)
    return full / reduced


def _tiff_pixel_size(file: tifffile.TiffFile, page: Any) -> tuple[float, float] | None:
    if file.is_ome:
        images = tifffile.xml2dict(file.ome_metadata or "")["OME"].get("Image", [])
        for image in images if isinstance(images, list) else [images]:
            stated = image["Pixels"]
            if stated["SizeX"] == page.imagewidth and "PhysicalSizeX" in stated:
                across, down = (
                    float(stated[f"PhysicalSize{axis}"])
                    * _MICRONS.get(stated.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                    for axis in ("XY" if "PhysicalSizeY" in stated else "XX")
                )
                return across, down
    unit = _MICRONS.get((file.imagej_metadata or {}).get("unit", ""))
    unit = unit or _TAG_MICRONS.get(page.resolutionunit)
    if unit and "XResolution" in page.tags and all(page.resolution):
        return unit / page.resolution[0], unit / page.resolution[1]
    return None


def _on_glass(image: Image.Image) -> Pixels:
    """RGBA as RGB. Transparent pixels are glass."""
    opaque = image.getchannel("A").getextrema()[0] == 255
    return np.asarray(image.convert("RGB")) if opaque else read_image(image)
