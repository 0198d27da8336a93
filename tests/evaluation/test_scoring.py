import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import tifffile
from evaluation_kit import discs, noisy, save
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial import KDTree
from skimage.draw import ellipse
from skimage.measure import points_in_poly

from vstain.clinical.blobs import estimate_mpp
from vstain.clinical.cells import score_pixels
from vstain.clinical.nuclei import Nuclei
from vstain.clinical.scores import clinical_scores, count_levels
from vstain.colour import dab_density, white_point
from vstain.errors import VstainError
from vstain.evaluation import scoring
from vstain.evaluation.scoring import score
from vstain.tables import read_table

LEVELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [40, 30, 20, 10]))


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_optical_density_is_on_qupaths_scale():
    pixels = np.array([[(176, 116, 87), (255, 255, 255), (0, 0, 0)]], np.uint8)
    brown, white, black = dab_density(pixels)[0]
    assert brown == pytest.approx(0.6, abs=0.01) and white == 0 and np.isfinite(black)
    # With no glass in sight, the brightest pixel is not white.
    assert dab_density(np.tile(pixels[:, :1], (8, 8, 1))) == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize("white", [178, 243, (222, 218, 210)])
def test_each_image_has_its_own_white_point(white):
    pixels = noisy(discs(LEVELS, white=np.array(white))[0], 1)
    assert white_point(pixels) == pytest.approx(np.broadcast_to(white, 3), abs=2)
    assert score_pixels(pixels, 0.5).scores()["levels"] == [40, 30, 20, 10]


@pytest.mark.parametrize(
    ("radius", "mpp", "counterstain"),
    [(8, 0.5, 0.1), (5, 0.5, 0.5), (16, 0.25, 0.2), (13, 0.5, 0.3)],
)
def test_forty_thirty_twenty_ten(radius, mpp, counterstain):
    pixels, centres = discs(LEVELS, radius, counterstain=counterstain)
    cells = score_pixels(pixels, mpp)
    scores = cells.scores()
    assert (scores["nuclei"], scores["h_score"], scores["positive_percent"]) == (100, 100, 60)
    assert (scores["allred_ps"], scores["allred_is"], scores["allred"]) == (4, 2, 6)
    distances, nearest = KDTree(centres).query(cells.nuclei.centres)
    assert distances.max() * mpp < 0.8 and (cells.levels() == LEVELS[nearest]).all()
    assert cells.nuclei.areas().mean() == pytest.approx(np.pi * radius**2, rel=0.25)


def test_small_weak_nuclei_need_no_counterstain():
    assert score_pixels(discs([1] * 10, 5, counterstain=0)[0], 0.5).scores()["levels"][1] == 10


@pytest.mark.parametrize(
    ("positive", "expected"),
    [
        (0, 0),
        (9, 1),
        (10, 2),
        (100, 2),
        (105, 3),
        (333, 3),
        (335, 4),
        (665, 4),
        (667, 5),
        (1000, 5),
    ],
)
def test_allred_bins_have_no_gaps(positive, expected):
    scores = clinical_scores([1000 - positive, 0, 0, positive])
    assert scores["allred_ps"] == expected and scores["allred"] == (expected and expected + 3)


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.integers(0, 50), min_size=4, max_size=4), st.integers(1, 200))
def test_scores_keep_their_ranges(levels, total):
    scores = clinical_scores(levels, total)
    assert scores["positive_percent"] <= scores["h_score"] <= 3 * scores["positive_percent"] + 1e-9
    assert scores["positive_percent"] <= 100 and scores["allred"] in (0, *range(2, 9))


def test_a_cut_belongs_to_the_upper_level():
    assert count_levels([0.19, 0.2, 0.4, 0.59, 0.6]) == [1, 1, 2, 1]


@pytest.mark.parametrize("side", [1, 200])
def test_no_nuclei_is_undefined(cli, tmp_path, side):
    save(tmp_path, {"glass": noisy(np.full((side, side, 3), 243), 2)})
    status, out, _ = cli("score", "glass.png", "--marker", "ER", "--json", "s.json")
    result = json.loads(Path("s.json").read_text())
    assert status == 0 and "undefined" in out and result["nuclei"] == 0
    assert result["h_score"] is result["allred"] is result["positive_percent"] is None


def test_the_command_writes_what_qupath_and_spreadsheets_read(cli, tmp_path):
    save(tmp_path / "ihc", {"=a b": discs(LEVELS)[0], "sub/é": discs([3] * 10)[0]})
    arguments = "score", "ihc", "--marker", "Ki-67", "--mpp", 0.5, "--json", "s.json"
    assert cli(*arguments)[0] == 0
    result = json.loads(Path("s.json").read_text())
    assert result["nuclei"] == 110 and result["positive_percent"] == pytest.approx(100 * 70 / 110)
    out = Path("ihc-scores")
    rows = read_table(out / "scores.csv", ["image", "h_score"])
    assert [(r.cells["image"], r.cells["h_score"]) for r in rows] == [
        ("=a b", "100.0"),
        ("sub/é", "300.0"),
    ]
    features = json.loads((out / "=a b.cells.geojson").read_text(encoding="utf-8"))["features"]
    cells = read_table(out / "=a b.cells.csv", ["x_px", "level"])
    for feature, row in zip(features, cells, strict=True):
        (ring,) = feature["geometry"]["coordinates"]
        centre = [float(row.cells["x_px"]), float(row.cells["y_px"])]
        assert ring[0] == ring[-1] and points_in_poly([centre], ring).all()
        name = feature["properties"]["classification"]["name"]
        assert name == ["Negative", "1+", "2+", "3+"][int(row.cells["level"])]
    colours = {colour for _, colour in Image.open(out / "sub/é.overlay.png").getcolors()}
    assert (230, 0, 0) in colours and (0, 90, 255) not in colours
    assert cli(*arguments, "--cuts", "0.4,0.6,0.9")[0] == 0
    assert json.loads(Path("s.json").read_text())["levels"] == [70, 20, 20, 0]
    assert cli(*arguments, "--detector", "contrast=5")[0] == 0
    assert json.loads(Path("s.json").read_text())["nuclei"] == 0


def test_paints_h_score_divides_by_the_he_count():
    ihc = discs([1, 3] * 10)[0]
    ihc[32:] = 255
    he = discs([0] * 20, radius=16, counterstain=0.8, eosin=0.4)[0]
    result = score(ihc, "ER", 0.5, he=he)
    assert (result["h_score"], result["nuclei_he"], result["h_score_he"]) == (200, 20, 100)
    with pytest.raises(VstainError, match="differ in shape"):
        score(ihc, "ER", 0.5, he=he[:32])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ihc", "--marker", "HER-2/neu"], "vstain probe"),
        (["ihc", "--marker", "CD3"], "membrane"),
        (["he", "--marker", "ER"], "looks like H&E"),
        (["ihc", "--marker", "ER", "--cuts", "0.4,0.2,0.6"], "rising"),
        (["ihc", "--marker", "ER", "--cuts", "low"], "three numbers"),
        (["ihc", "--marker", "ER", "--detector", "contrst=1"], "Did you mean 'contrast'"),
        (["ihc", "--marker", "ER", "--mpp", "10"], "too small"),
        (["ihc", "--marker", "ER", "--mpp", "0"], "--mpp"),
        (["ihc", "--marker", "ER", "--out", "ihc/scores"], "within the input"),
        (["ihc/a.png", "--marker", "ER", "--json", "ihc/a.png"], "also an input"),
        (["nowhere.png", "--marker", "ER"], "does not exist"),
    ],
)
def test_mistakes_are_named_and_write_nothing(cli, tmp_path, arguments, message):
    save(tmp_path / "ihc", {"a": discs([1] * 10)[0]})
    save(tmp_path / "he", {"a": discs([0] * 10, eosin=0.4)[0]})
    before = sorted(tmp_path.rglob("*"))
    status, _, error = cli("score", *arguments)
    assert status == 1 and message in error and sorted(tmp_path.rglob("*")) == before


def test_a_missing_pixel_size_is_estimated():
    fine, coarse = (estimate_mpp([discs(LEVELS[:20], radius)[0]]) for radius in (14, 7))
    assert fine == pytest.approx(0.23, rel=0.2) and coarse == pytest.approx(2 * fine, rel=0.15)
    result = score(discs(LEVELS, 14)[0], "ER")
    assert result["h_score"] == 100 and result["images"][0]["mpp_estimated"]


def test_a_slide_counts_each_nucleus_once_and_no_ink(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "TILE", 100)
    monkeypatch.setattr(scoring, "_LARGEST_TILE", 512)
    pixels, centres = discs(LEVELS, radius=16, white=240)
    pixels = np.pad(pixels, ((0, 500), (0, 0), (0, 0)), constant_values=240)
    pixels[ellipse(900, 300, 90, 200)] = 20
    folder = tmp_path / "slides"
    save(folder, {"case.tif.preview": pixels[::8, ::8]}, ".jpg")
    tifffile.imwrite(folder / "case.tif", pixels, tile=(256, 256))
    with pytest.raises(VstainError, match="--mpp"):
        score(folder, "ER")
    stated = {"resolution": (4e4, 4e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(folder / "case.tif", pixels, tile=(256, 256), **stated)
    assert score(folder, "ER", out="out")["levels"] == [40, 30, 20, 10]
    rows = read_table(Path("out/case.cells.csv"), ["x_px"])
    found = [(float(row.cells["x_px"]), float(row.cells["y_px"])) for row in rows]
    assert KDTree(found).query(centres)[0].max() < 3


def test_any_segmenter_can_be_the_detector():
    pixels, _ = discs(LEVELS)
    y, x = np.mgrid[:320, :320] // 32
    labels = np.where(pixels[..., 0] < 255, 10 * y + x + 1, 0)
    assert (
        score(pixels, "ER", 0.5, detector=lambda *_: Nuclei.from_labels(labels))["h_score"] == 100
    )
    assert Nuclei.from_labels(labels).areas() == pytest.approx((labels == 1).sum(), rel=0.05)


@pytest.mark.extended
def test_accuracy_on_real_ki67_and_on_the_phantom(shared):
    benchmark = runpy.run_path(Path(__file__).parents[2] / "tools/benchmarks/nuclei.py")
    f1, errors = benchmark["ki67"](shared / "data/ki67")
    assert np.mean(f1) >= 0.75 and np.abs(errors).mean() <= 5
    for mpp in (0.5, None):
        assert np.abs(benchmark["phantom"](shared / "data/phantom", mpp)).mean(axis=1).max() <= 5


def test_default_folders_replace_nothing(cli, tmp_path, monkeypatch):
    for folder, level in (("real", 1), ("virtual", 3)):
        save(tmp_path / folder, {"x": discs([level] * 10)[0]})
        assert cli("score", f"{folder}/x.png", "--marker", "ER", "--mpp", 0.5)[0] == 0
    tables = [read_table(Path(f"x-scores{end}/scores.csv"), ["h_score"]) for end in ("", "-2")]
    assert [rows[0].cells["h_score"] for rows in tables] == ["100.0", "300.0"]
    monkeypatch.chdir("real")
    assert cli("score", ".", "--marker", "ER", "--mpp", 0.5)[0] == 0
    assert (tmp_path / "real-scores/scores.csv").is_file()


def test_an_he_tile_in_a_folder_is_left_out_and_named(cli, tmp_path):
    save(tmp_path / "ihc", {"a": discs([0] * 10, eosin=0.4)[0], "b": discs([1] * 10)[0]})
    status, out, error = cli("score", "ihc", "--marker", "ER", "--mpp", 0.5)
    assert status == 0 and "10 nuclei" in out and "a.png" in error
