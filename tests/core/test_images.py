import unicodedata

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from vstain import VstainError
from vstain.images import match_folders, read_brightfield, write_image
from vstain.synthetic import draw_section

HE = draw_section(0, 64).he


def test_sixteen_bit_files_read_as_eight_bit(tmp_path):
    deep = HE.astype(np.uint16) * 257
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite(tmp_path / "a.tif", deep, photometric="rgb")
    for name in ("a.png", "a.tif"):
        np.testing.assert_array_equal(read_brightfield(tmp_path / name), HE)


def test_palette_cmyk_and_misnamed_files(tmp_path):
    image = Image.fromarray(HE)
    image.quantize(256).save(tmp_path / "palette.png")
    image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    image.save(tmp_path / "jpeg.png", "JPEG", quality=98, subsampling=0)
    for path in tmp_path.iterdir():
        assert np.abs(read_brightfield(path) - HE.astype(int)).mean() < 2, path


def test_transparent_is_glass(tmp_path):
    rgba = np.dstack([HE, np.full((64, 64), 255, np.uint8)])
    rgba[:, :32] = 0
    Image.fromarray(rgba).save(tmp_path / "a.png")
    for given in (tmp_path / "a.png", rgba, Image.fromarray(rgba)):
        pixels = read_brightfield(given)
        assert (pixels[:, :32] == 255).all()
        np.testing.assert_array_equal(pixels[:, 32:], HE[:, 32:])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_rotation_is_applied_and_profile_ignored(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(HE[:40]).save(tmp_path / name, exif=exif, icc_profile=profile)
    for given in (tmp_path / name, Image.open(tmp_path / name)):
        np.testing.assert_array_equal(read_brightfield(given), np.rot90(HE[:40], -1))


def test_greyscale_and_fluorescence_are_refused_by_name(tmp_path):
    grey = Image.fromarray(HE).convert("L")
    glowing = np.zeros_like(HE)
    glowing[..., 2] = 220 * (np.asarray(grey) < 100)
    cases = {
        "one.png": (grey, "one channel"),
        "three.png": (grey.convert("RGB"), "greyscale"),
        "dapi.png": (Image.fromarray(glowing), "fluorescence"),
    }
    for name, (image, reason) in cases.items():
        image.save(tmp_path / name)
        with pytest.raises(VstainError, match=f"{name}.*{reason}"):
            read_brightfield(tmp_path / name)


def test_glass_and_scanner_fill_are_not_mistaken_for_them():
    glass = np.random.default_rng(0).normal(180, 3, (64, 64, 1)).repeat(3, 2).astype(np.uint8)
    filled = HE.copy()
    filled[:, :48] = 0
    for pixels in (glass, filled, np.full((1, 1, 3), 255, np.uint8)):
        assert read_brightfield(pixels) is pixels


@pytest.mark.parametrize("array", [HE / 255, HE[..., 0], HE.transpose(2, 0, 1), HE[:0]])
def test_other_arrays_are_refused(array):
    with pytest.raises(VstainError, match="uint8 RGB"):
        read_brightfield(array)


def test_a_truncated_file_is_named(tmp_path):
    write_image(tmp_path / "a.png", HE)
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:2000])
    with pytest.raises(VstainError, match=r"a\.png is damaged"):
        read_brightfield(tmp_path / "a.png")


def touch(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).touch()
    return folder


def test_folders_pair_by_name_and_litter_is_ignored(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é b")
    he = touch(tmp_path / "he", "a.JPG", "é b.png", "c.1.tif", ".DS_Store", "._a.png", "Thumbs.db")
    ihc = touch(tmp_path / "ihc", "c.1.png", f"{decomposed}.jpeg", "a.png")
    found = {name: (a.name, b.name) for name, (a, b) in match_folders(he, ihc).items()}
    assert found == {
        "a": ("a.JPG", "a.png"),
        "c.1": ("c.1.tif", "c.1.png"),
        "é b": ("é b.png", f"{decomposed}.jpeg"),
    }


def test_missing_partners_and_twins_are_named(tmp_path):
    he, ihc = touch(tmp_path / "he", "a.png", "b.png"), touch(tmp_path / "ihc", "a.png", "c.png")
    with pytest.raises(VstainError, match=r"b\.png.*c\.png"):
        match_folders(he, ihc)
    with pytest.raises(VstainError, match="same name"):
        match_folders(touch(he, "a.jpg"), ihc)
