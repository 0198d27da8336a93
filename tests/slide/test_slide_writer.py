import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image
from slide_helpers import difference, tissue

from vstain.errors import VstainError
from vstain.images import resize
from vstain.slide.reader import open_slide
from vstain.slide.writer import SlideWriter

COLOURS = np.array(
    [[(176, 116, 87), (70, 70, 160), (243, 243, 243)], [(230, 160, 200), (20, 160, 60), (0, 0, 0)]],
    np.uint8,
)
PATCHES = COLOURS.repeat(300, axis=0).repeat(400, axis=1)


def write(path, pixels, **options):
    with SlideWriter(path, pixels.shape[1], pixels.shape[0], 0.325, **options) as writer:
        for x in reversed(range(0, pixels.shape[1], 512)):
            writer.put(x, 0, pixels[:, x : x + 512])
    return path


def assert_patches(level):
    tall, wide = level.shape[0] // 2, level.shape[1] // 3
    inner = level[: 2 * tall, : 3 * wide].reshape(2, tall, 3, wide, 3)[:, 6:-6, :, 6:-6]
    assert difference(inner.mean(axis=(1, 3)), COLOURS).max() <= 2


@pytest.mark.parametrize("lossless", [False, True])
def test_openslide_sees_colours_levels_and_pixel_size(tmp_path, lossless):
    with openslide.OpenSlide(write(tmp_path / "a.tif", PATCHES, lossless=lossless)) as slide:
        assert slide.level_dimensions == ((1200, 600), (600, 300), (300, 150), (150, 75))
        assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.325)
        for level, size in enumerate(slide.level_dimensions):
            assert_patches(np.asarray(slide.read_region((0, 0), level, size).convert("RGB")))
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


@pytest.mark.extended
def test_bioformats_sees_colours_levels_and_pixel_size(tmp_path, bioformats):
    paths = [write(tmp_path / f"{flag}.ome.tif", PATCHES, lossless=flag) for flag in (False, True)]
    for mpp, levels in bioformats(*paths):
        assert (mpp, len(levels)) == (0.325, 4)
        for index, level in enumerate(levels):
            assert_patches(level.reshape(600 >> index, 1200 >> index, 3))


@pytest.mark.parametrize("size", [(1, 1), (257, 301), (513, 1025)])
def test_lossless_ome_pyramid_is_exact(tmp_path, size):
    pixels = tissue(600, 1100)[: size[0], : size[1]]
    path = write(tmp_path / "a.ome.tif", pixels, lossless=True, description="<b>é & c")
    with tifffile.TiffFile(path) as file:
        assert tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Description"] == "<b>é & c"
        expected = Image.fromarray(pixels)
        for level in file.series[0].levels:
            assert np.array_equal(level.asarray(squeeze=False).reshape(-1), np.ravel(expected))
            expected = expected.reduce(2)
        assert max(expected.size) <= 128
    with open_slide(path) as slide:
        assert slide.mpp == 0.325
        assert np.array_equal(slide.read(0, 0, slide.width, slide.height), pixels)


@pytest.mark.parametrize("zoom", [1, 4])
def test_jpeg_adds_no_step_at_tile_borders(tmp_path, zoom):
    pixels = resize(tissue(1024 // zoom, 1024 // zoom), 1024, 1024)
    ratios = []
    for image in (pixels, tifffile.imread(write(tmp_path / "a.tif", pixels))):
        steps = difference(image[1:], image[:-1]).mean(axis=(1, 2))
        ratios.append(steps[255::256].mean() / steps.mean())
    assert ratios[1] / ratios[0] < 1.1


def test_only_the_same_job_resumes_and_nothing_looks_finished(tmp_path):
    path, pixels = tmp_path / "a.tif", tissue(256, 256)

    def interrupted(job):
        with pytest.raises(KeyboardInterrupt), SlideWriter(path, 512, 256, 1, job=job) as writer:
            found = set(writer.done)
            writer.put(0, 0, pixels)
            raise KeyboardInterrupt
        return found

    assert [interrupted(job) for job in ("a", "a", "b")] == [set(), {(0, 0)}, set()]
    assert [found.name for found in tmp_path.iterdir()] == [".a.tif.tiles"]
    with SlideWriter(path, 512, 256, 1, job="b"):
        pass
    written = tifffile.imread(path)
    assert difference(written[:, :256], pixels).mean() < 3
    assert (written[:, 256:] == 255).all()


def test_two_writers_cannot_share_an_output(tmp_path):
    with SlideWriter(tmp_path / "a.tif", 9, 9, 1), pytest.raises(VstainError, match="Another"):
        SlideWriter(tmp_path / "a.tif", 9, 9, 1).__enter__()
