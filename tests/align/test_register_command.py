import json

import numpy as np
import pytest
from sections import GLASS, he, ihc, red_correlation, save, tissue, turned

from vstain.align.points import read_points
from vstain.align.register import register
from vstain.align.section import read_section
from vstain.align.transform import Transform
from vstain.errors import VstainError
from vstain.images import read_image
from vstain.slide.reader import open_slide

SHAPE = 360, 440


def inner_points(maps):
    return np.random.default_rng(0).uniform(0.3, 0.7, (40, 2)) * maps.shape[1]


def test_a_mirrored_turned_image_of_unknown_scale_and_its_points(cli, tmp_path):
    maps = tissue(*SHAPE, outline=True)
    other, origin = turned(maps, 130, mirror=True, scale=0.7)
    points, out = inner_points(other), tmp_path / "out"
    table = tmp_path / "points.csv"
    table.write_text(" ,X,Y\n" + "".join(f"{i:03},{x},{y}\n" for i, (x, y) in enumerate(points)))
    files = save(tmp_path / "he.png", he(maps)), save(tmp_path / "ihc.png", ihc(other))
    status, said, _ = cli("register", *files, out, "--points", table)
    assert status == 0 and "mirrored" in said
    mapped = read_points(out / "points.csv")
    assert np.median(np.linalg.norm(mapped.places - origin(points), axis=1)) < 1
    assert (out / "points.csv").read_text().startswith(",X,Y\n000,")
    loaded = Transform.load(out / "transform.json")
    assert np.allclose(loaded.to_fixed(points), mapped.places, atol=0.02)
    assert red_correlation(read_image(out / "warped.png"), ihc(maps)) > 0.9
    report = json.loads((out / "registration.json").read_text())
    assert report["success"] and report["rotation"] == pytest.approx(130, abs=3)
    assert report["scale"] == pytest.approx(0.7, abs=0.03)


def test_a_pale_inked_slide_at_half_the_resolution_lands_on_the_fixed_grid(tmp_path):
    maps = tissue(*SHAPE, outline=True)
    other, origin = turned(maps, 90, scale=0.5)
    pale = ihc(other, dab=0, strength=0.4)
    pale[4:14, 10:200] = 20, 20, 25
    moving = save(tmp_path / "ihc.tif", pale, 0.65)
    with open_slide(moving) as slide:
        section = read_section(slide)
    truth = other[0, section.y :, section.x :][: len(section.tissue), : section.tissue.shape[1]]
    assert (section.tissue == (truth > 0.5)).mean() > 0.93

    result = register(save(tmp_path / "he.tif", he(maps), 0.325), moving, tmp_path / "out")
    points = inner_points(other)
    assert np.median(np.linalg.norm(result.transform.to_fixed(points) - origin(points), axis=1)) < 1
    with open_slide(tmp_path / "out/warped.ome.tif") as warped:
        assert (warped.height, warped.width, warped.mpp) == (*SHAPE, pytest.approx(0.325))
        middle = np.s_[60:300, 60:380]
        assert red_correlation(warped.overview(1), ihc(maps, dab=0), middle) > 0.85


def test_a_rerun_keeps_outputs_until_the_transform_changes(tmp_path):
    maps, out, table = tissue(200, 240, outline=True), tmp_path / "out", tmp_path / "cells.csv"
    files = save(tmp_path / "he.tif", he(maps), 0.5), save(tmp_path / "ihc.tif", ihc(maps), 0.5)
    table.write_text("Class Name,x,Y\nTumour,100,80\n")
    register(*files, out, points=table, stiff=True)
    register(*files, out, stiff=True, warp=False)
    assert (out / "points.csv").read_text().startswith("Class Name,x,Y\nTumour,")
    assert (out / "warped.ome.tif").exists()
    save(files[1], ihc(maps)[::-1], 0.5)
    register(*files, out, stiff=True, warp=False)
    assert not (out / "points.csv").exists() and not (out / "warped.ome.tif").exists()


def test_other_tissue_of_the_same_shape_fails_and_leaves_no_result(cli, tmp_path):
    fixed = save(tmp_path / "he.tif", he(tissue(*SHAPE, outline=True)), 0.5)
    moving = save(tmp_path / "ihc.tif", ihc(tissue(*SHAPE, 5, outline=True)), 0.5)
    status, _, error = cli("register", fixed, moving, tmp_path / "out")
    assert status == 1 and "failed" in error and "ihc.tif" in error
    left = {path.name for path in (tmp_path / "out").glob("[!.]*")}
    assert left == {"overlay.png", "registration.json"}
    assert not json.loads((tmp_path / "out/registration.json").read_text())["success"]


def test_glass_and_occupied_folders_are_refused(tmp_path):
    fixed = save(tmp_path / "he.png", he(tissue(128, 128)))
    blank = save(tmp_path / "blank.png", np.full((128, 128, 3), GLASS, np.uint8))
    with pytest.raises(VstainError, match=r"blank\.png is blank"):
        register(fixed, blank, tmp_path / "out")
    with pytest.raises(VstainError, match="holds other files"):
        register(fixed, fixed, tmp_path)
    (table := tmp_path / "out/points.csv").write_text("x,y\n1,2\n")
    with pytest.raises(VstainError, match="would be overwritten"):
        register(fixed, fixed, tmp_path / "out", points=table)


def test_points_as_spreadsheets_save_them(tmp_path):
    table = tmp_path / "points.csv"
    table.write_text("\ufeffMy points\nid;x;Y\n\n007;12,5;1e2\n", encoding="utf-8")
    assert read_points(table).places.tolist() == [[12.5, 100]]
    for cell in ("1,234", "", "nan", "left"):
        table.write_text(f"x;y\n1;{cell}\n")
        with pytest.raises(VstainError, match="line 2"):
            read_points(table)


@pytest.mark.extended
def test_real_sections_meet_their_landmarks(shared, tmp_path):
    folder = shared / "data/landmarks"
    (fixed,) = folder.glob("*-He-*.jpg")
    truth, errors = read_points(fixed.with_suffix(".csv")).places, []
    for moving in sorted(set(folder.glob("*.jpg")) - {fixed}):
        register(fixed, moving, tmp_path / moving.stem, points=moving.with_suffix(".csv"))
        mapped = read_points(tmp_path / moving.stem / "points.csv").places
        errors.append(np.median(np.linalg.norm(mapped - truth, axis=1)) / np.hypot(892, 661))
    assert len(errors) == 4 and np.mean(errors) <= 0.006


def test_one_of_two_sections_on_a_slide_will_do_but_symmetric_tissue_is_ambiguous(tmp_path):
    maps = tissue(200, 240, outline=True)
    fixed = save(tmp_path / "he.tif", he(maps), 0.5)
    twice = save(tmp_path / "twice.tif", np.hstack([ihc(maps)] * 2), 0.5)
    found = register(fixed, twice, tmp_path / "out", stiff=True, warp=False).transform
    assert np.allclose(found.to_moving([[100, 80]]) % 240, [[100, 80]], atol=1)
    symmetric = np.concatenate([maps[..., :120], maps[..., 119::-1]], axis=2)
    files = (save(tmp_path / f"{f.__name__}2.tif", f(symmetric), 0.5) for f in (he, ihc))
    with pytest.raises(VstainError, match="two different positions"):
        register(*files, tmp_path / "other")
