"""Our fast layers and warps against torch's and SciPy's plain ones."""

import numpy as np
import pytest
import torch
from core_kit import tile
from scipy.ndimage import map_coordinates
from torch.nn import functional as F

from vstain.components.layers import UpConv, reflect
from vstain.components.registration.search import block_match
from vstain.components.statistics import TileNorm
from vstain.tensors import to_tensor
from vstain.warps import inside, integrate, invert, resize_field, warp


def assert_same_with_gradients(ours, theirs, shape=(2, 6, 7, 9)):
    torch.manual_seed(0)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    torch.testing.assert_close(ours(x), theirs(x), atol=1e-5, rtol=1e-4)
    upstream = torch.randn_like(theirs(x))
    gradients = (torch.autograd.grad(layer(x), x, upstream) for layer in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("by", [1, 3, 6])
def test_reflection(by):
    assert_same_with_gradients(lambda x: reflect(x, by), lambda x: F.pad(x, [by] * 4, "reflect"))


def test_folded_upsampling():
    up = UpConv(6, 4)
    assert_same_with_gradients(
        up, lambda x: F.conv2d(F.interpolate(x, scale_factor=2), up.weight, up.bias, padding=1)
    )


def test_instance_and_group_norm():
    assert_same_with_gradients(TileNorm(), F.instance_norm)
    assert_same_with_gradients(
        TileNorm(groups=2), lambda x: F.channel_shuffle(F.group_norm(F.channel_shuffle(x, 3), 2), 2)
    )


def test_norm_keeps_a_small_variance_in_bfloat16():
    x = (3 + 0.1 * torch.randn(1, 8, 256, 256)).bfloat16().to(memory_format=torch.channels_last)
    assert (TileNorm()(x) - F.instance_norm(x.float())).abs().max() < 0.05


def smooth_field(seed, size):
    coarse = torch.randn(1, 2, 3, 3, generator=torch.Generator().manual_seed(seed))
    return size * F.interpolate(coarse, (96, 80), mode="bicubic")


@pytest.mark.parametrize("seed", range(3))
def test_warp_equals_scipy(seed):
    image, field = torch.rand(1, 1, 96, 80), smooth_field(seed, 5)
    places = np.indices((96, 80)) + field[0].flip(0).numpy()
    expected = map_coordinates(image[0, 0].numpy(), places, order=1, mode="nearest")
    np.testing.assert_allclose(warp(image, field)[0, 0], expected, atol=1e-4)
    within = (places >= -0.5).all(0) & (places[0] <= 95.5) & (places[1] <= 79.5)
    np.testing.assert_array_equal(inside(field)[0, 0], within)


@pytest.mark.parametrize("seed", range(3))
def test_the_inverse_undoes_a_field_and_its_negative_does_not(seed):
    field = integrate(smooth_field(seed, 5))

    def left_over(back):
        return ((back + warp(field, back)).norm(dim=1) * inside(back)[:, 0]).max()

    assert left_over(invert(field)) < 0.05
    assert left_over(-field) > 1


def test_integration_does_not_fold():
    def least_jacobian(field):
        (xy, xx), (yy, yx) = (np.gradient(component) for component in field[0].numpy())
        return ((1 + xx) * (1 + yy) - xy * yx).min()

    velocity = smooth_field(0, 14)
    assert least_jacobian(velocity) < 0 < least_jacobian(integrate(velocity))


def test_resizing_a_field_scales_each_axis():
    assert resize_field(torch.ones(1, 2, 4, 4), (8, 12))[0, :, 0, 0].tolist() == [3, 2]


def test_block_matching_finds_a_shift_across_stains():
    pixels = tile(side=160, ihc="truth")
    he, ihc = pixels[None, 16:144, 16:144, :3], pixels[None, 8:136, 28:156, 3:6]
    field = block_match(to_tensor(he, "cpu"), to_tensor(ihc, "cpu"), reach=24)
    assert field.flatten(2).median(2).values[0].tolist() == pytest.approx([12, -8], abs=0.5)
