import numpy as np
import pytest
import torch
from core_kit import PAINT, PRINTER, model, tile
from PIL import Image

import vstain
from vstain import VstainError, tiling
from vstain.images import resize, write_image
from vstain.tensors import to_pixels, to_tensor

HE = tile(side=256)[..., :3]


@pytest.mark.parametrize("size", [(1, 1), (2, 90), (257, 301), (700, 1100), (1088, 1920)])
@pytest.mark.parametrize(
    ("recipe", "downsample"), [(PRINTER, 1), (PAINT, 4)], ids=["printer", "paint"]
)
def test_any_size_comes_back_the_same_size(recipe, downsample, size):
    stainer = model(recipe)
    stainer.info.downsample = downsample
    stained = stainer.stain(tiling.region(HE, 0, 0, *size))
    assert (stained.shape, stained.dtype) == ((*size, 3), np.uint8)


def test_an_array_an_image_a_path_and_a_tensor_give_the_same_stain(tmp_path):
    stainer = model(PRINTER)
    stainer.precision = "fp32"
    write_image(tmp_path / "a.png", HE)
    expected = to_pixels(stainer(to_tensor(np.stack([HE[::-1], HE]), "cpu")))[1]
    for given in (HE, Image.fromarray(HE), tmp_path / "a.png", str(tmp_path / "a.png")):
        np.testing.assert_allclose(stainer.stain(given), expected, atol=1)


def test_the_network_sees_the_same_field_at_any_pixel_size():
    stainer, seen = model(PRINTER), []
    stainer.info.mpp, stainer.info.downsample = 0.5, 2
    stainer.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].shape[2:]))
    stainer.stain(HE)
    stainer.stain(resize(HE, 512, 512), mpp=0.25)
    stainer.stain(resize(HE, 64, 64), mpp=2)
    assert seen == [(128, 128)] * 3
    for mpp in (0, float("nan"), 1e4):
        with pytest.raises(VstainError, match="mpp"):
            stainer.stain(HE, mpp=mpp)


@pytest.mark.parametrize("recipe", [PRINTER, PAINT], ids=["printer", "paint"])
def test_blocks_join_as_if_there_were_one(recipe, monkeypatch):
    stainer, image = model(recipe), HE.copy()
    stainer.precision = "fp32"
    image[:, 150:] = 243
    brush = stainer.brush(tiling.sample_tiles(image, stainer.info.tile_size))
    whole = tiling.stain_in_blocks(brush, image)
    monkeypatch.setattr(tiling.Brush, "core", 2 * 56)
    assert whole.std() > 5
    np.testing.assert_allclose(tiling.stain_in_blocks(brush, image), whole, atol=1)


def test_fixed_statistics_of_one_tile_are_its_own_and_leave_the_model_alone():
    stainer = model(PRINTER)
    stainer.precision = "fp32"
    before = stainer.stain(HE[::2, ::2])
    np.testing.assert_allclose(stainer.brush([HE])(HE), stainer.stain(HE), atol=1)
    np.testing.assert_array_equal(stainer.stain(HE[::2, ::2]), before)


def test_glass_stays_glass():
    glass = np.random.default_rng(0).normal(243, 2, (64, 64, 3)).astype(np.uint8)
    np.testing.assert_array_equal(model(PRINTER).stain(glass), glass)


def test_style_changes_the_output():
    stainer = model(PRINTER)
    pale, brown = (
        np.full((32, 32, 3), colour, np.uint8) for colour in ([230, 230, 240], [120, 70, 30])
    )
    stains = [stainer.stain(HE, reference=reference).astype(int) for reference in (pale, brown)]
    assert np.abs(stains[0] - stains[1]).mean() > 2


def test_what_a_model_cannot_do_is_refused():
    with pytest.raises(VstainError, match="no style"):
        model(PRINTER, style=None).stain(HE, reference=HE)
    with pytest.raises(VstainError, match="no head"):
        model(PRINTER).uncertainty(HE)
    with pytest.raises(VstainError, match=r"\(B, 3, H, W\)"):
        model(PRINTER)(torch.zeros(3, 8, 8))
    with pytest.warns(UserWarning, match="untrained"):
        vstain.build(PRINTER).stain(HE)
