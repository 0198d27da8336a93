"""The geometry of slide staining, with plain functions for brushes."""

import json

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from slide_helpers import GLASS, difference, glass, half_tissue, save_slide, tissue

from vstain import tiling
from vstain.errors import VstainError
from vstain.images import resize
from vstain.slide.painting import paint, read_mirrored, tissue_samples
from vstain.slide.reader import open_slide
from vstain.slide.regions import read_region, region_mask
from vstain.slide.survey import survey
from vstain.slide.tissue import glass_colour
from vstain.slide.windows import rectangles
from vstain.slide.writer import SlideWriter
from vstain.tiling import Brush

BROWN = (120, 70, 30)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tiling, "BLOCK", 256)


def brown(region):
    return np.full_like(region, BROWN)


def blur(region):
    return ndimage.uniform_filter(region, (9, 9, 1), mode="constant")


def painted(tmp_path, pixels, brush, scale=1.0, region=None):
    with open_slide(save_slide(tmp_path / "in.tif", pixels)) as slide:
        found = survey(slide, region)
        size = slide.width, slide.height
        with SlideWriter(tmp_path / "out.tif", *size, 0.5, lossless=True, glass=found.glass) as out:
            paint(slide, found, brush, scale, out)
    return tifffile.imread(tmp_path / "out.tif")


@pytest.mark.parametrize("scale", [1.0, 0.5, 1.25, 2.0])
@pytest.mark.parametrize("grid", [4, 56])
def test_blocks_give_what_one_pass_over_the_whole_slide_gives(tmp_path, scale, grid):
    pixels = tissue(330, 650)
    small = resize(pixels, round(330 / scale), round(650 / scale))
    expected = resize(ndimage.uniform_filter(small, (9, 9, 1), mode="mirror"), 330, 650)
    error = difference(painted(tmp_path, pixels, Brush(blur, 4, grid), scale), expected)
    assert error.max() <= (0 if scale == 1 else 3)
    assert error.mean() < 0.1


def test_glass_is_skipped_and_stays_glass_whatever_the_brush_does(tmp_path):
    seen = []
    brush = Brush(lambda region: seen.append(region.size // 3) or brown(region), 0, 4)
    stained = painted(tmp_path, half_tissue(300, 1200), brush)
    assert (stained[:, :600] == BROWN).all()
    assert difference(stained[:, 603:], GLASS).max() <= 1
    assert sum(seen) < 1.1 * 300 * 600


@pytest.mark.parametrize("centre", [(512, 768), (300, 1204)])
def test_one_pale_nucleus_is_stained(tmp_path, centre):
    pixels = glass(1000, 1500)
    y, x = np.ogrid[:1000, :1500]
    nucleus = np.hypot(y - centre[0], x - centre[1]) <= 6
    pixels[nucleus] = (215, 205, 228)
    stained = painted(tmp_path, pixels, Brush(brown, 8, 4))
    assert (stained[nucleus] == BROWN).all()
    assert (difference(stained, GLASS).max(axis=2) > 1).sum() < 20**2


def test_the_samples_of_a_small_fragment_are_tissue(tmp_path):
    pixels = glass(400, 400)
    pixels[100:148, 210:258] = tissue(48, 48)
    with open_slide(save_slide(tmp_path / "a.tif", pixels)) as slide:
        samples = np.stack(tissue_samples(slide, survey(slide), 1, 128))
    assert samples.shape[1:] == (128, 128, 3) and (samples[..., 1] < 200).mean() > 0.7


@pytest.mark.parametrize("tint", [(240, 236, 222), (242, 226, 238)])
def test_a_tint_is_glass_unless_clear_glass_lies_beside_it(tint):
    pixels = (glass(200, 200).astype(int) - GLASS + tint).astype(np.uint8)
    pixels[:80] = tissue(80, 200)
    assert difference(glass_colour(pixels), tint).max() <= 1
    pixels[:40] = GLASS
    assert glass_colour(pixels[::-1]) == (GLASS,) * 3


def square(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side]]


def test_only_the_region_is_stained(tmp_path):
    ring = {"type": "Polygon", "coordinates": [square(100, 100, 300), square(200, 200, 100)]}
    more = {"type": "MultiPolygon", "coordinates": [[square(550, -50, 150)], [square(9e3, 0, 5)]]}
    shapes = [ring, more, {"type": "Point", "coordinates": [20, 20]}, None]
    features = [{"type": "Feature", "geometry": shape} for shape in shapes]
    path = tmp_path / "a.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), "utf-8-sig")
    inside = np.zeros((500, 600), bool)
    inside[100:400, 100:400], inside[200:300, 200:300], inside[:100, 550:] = True, False, True
    assert (region_mask(read_region(path), 600, 500, 1) != inside).mean() < 0.005
    stained = painted(tmp_path, tissue(500, 600), Brush(brown, 0, 4), region=read_region(path))
    assert (stained[inside] == BROWN).all()
    assert (stained[~ndimage.maximum_filter(inside, 45)] == 255).all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not GeoJSON"),
        ("[1, 2]", "not GeoJSON"),
        ('{"type": "Polygon", "coordinates": [[[0, 0], [1, NaN], [2, 2]]]}', "not GeoJSON"),
        ('{"type": "Polygon", "coordinates": [[0, 0], [1, 1]]}', "not GeoJSON"),
        ('{"type": "LineString", "coordinates": [[0, 0], [1, 1]]}', "holds no area"),
    ],
)
def test_bad_regions_are_refused(tmp_path, text, cause):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(VstainError, match=f"a.geojson .*{cause}"):
        read_region(tmp_path / "a.geojson")


def test_a_region_beside_the_tissue_is_refused(tmp_path):
    region = [[np.array(square(300, 10, 50), float)]]
    with pytest.raises(VstainError, match="region holds no tissue"):
        painted(tmp_path, half_tissue(100, 400), Brush(brown, 0, 4), region=region)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=20)), st.integers(0, 3))
def test_rectangles_cover_once_and_cost_no_more_than_one_box(needed, halo):
    count, cost = np.zeros(needed.shape, int), 0
    for left, top, right, bottom in rectangles(needed, halo, 1):
        count[top:bottom, left:right] += 1
        cost += (right - left + 2 * halo) * (bottom - top + 2 * halo)
    assert (count[needed] == 1).all() and count.max() <= 1
    assert cost <= np.prod(np.add(needed.shape, 2 * halo))


def test_mirrored_reads_agree_with_numpy(tmp_path):
    pixels = tissue(40, 50)
    padded = np.pad(pixels, ((200, 200), (200, 200), (0, 0)), "reflect")
    rng = np.random.default_rng(0)
    with open_slide(save_slide(tmp_path / "a.tif", pixels)) as slide:
        for x, y, wide, tall in rng.integers([-99, -99, 1, 1], 99, (200, 4)).tolist():
            expected = padded[200 + y :, 200 + x :][:tall, :wide]
            assert np.array_equal(read_mirrored(slide, x, y, wide, tall, 1), expected)


def test_the_halo_is_trimmed_to_what_the_brush_uses():
    samples = [tissue(64, 64)]
    assert Brush(blur, 40, 2).trimmed(samples).halo == 4
    far = Brush(lambda region: np.roll(region, 40, axis=1), 40, 4)
    assert far.trimmed(samples).halo == 40
