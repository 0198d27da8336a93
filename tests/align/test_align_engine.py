import numpy as np
import pytest
import sections
import torch
from sections import he, ihc, next_section, tissue

from vstain.align.dense import align
from vstain.align.pixels import to_batch
from vstain.align.smoothing import _prior, _solve, spread, unfold
from vstain.align.transform import Transform
from vstain.errors import VstainError
from vstain.images import match_folders, read_image


def determinants(field):
    (xy, yy), (xx, yx) = field.diff(dim=1)[:, :, 1:], field.diff(dim=2)[:, 1:]
    return (1 + xx) * (1 + yy) - xy * yx


@pytest.mark.parametrize("stain", [{}, {"dab": 0, "strength": 0.25}], ids=["positive", "pale"])
def test_a_known_deformation_is_recovered_across_stains(stain):
    maps = tissue(160, 200)
    found = align(to_batch([he(maps)]), to_batch([ihc(next_section(maps), **stain)]))
    places = sections.centres(160, 200)
    reached = sections.bend(places + found.field[0].permute(1, 2, 0).numpy())
    assert np.median(np.linalg.norm(sections.bend(places) - places, axis=-1)) > 5
    assert np.median(np.linalg.norm(reached - places, axis=-1)) < 0.6
    assert determinants(found.field[0]).min() > 0.2
    assert found.quality > 0.5


def test_unrelated_and_blank_pairs_stay_put_and_do_not_disturb_their_batch():
    maps, blank = tissue(128, 128), np.full((128, 128, 3), 255, np.uint8)
    fixed = to_batch([he(maps), he(maps), he(maps), blank])
    moving = to_batch([ihc(next_section(maps)), ihc(tissue(128, 128, 1)), blank, blank])
    with torch.autocast("cpu", torch.bfloat16):
        together = align(fixed, moving)
    assert torch.allclose(together.field[:1], align(fixed[:1], moving[:1]).field, atol=0.1)
    assert (together.field[1:] == 0).all()
    assert (together.quality[1:] < 0.1).all()


def test_batches_of_two_shapes_are_refused():
    with pytest.raises(VstainError, match="one shape"):
        align(torch.zeros(1, 3, 64, 64), torch.zeros(1, 3, 64, 65))


def test_the_solver_agrees_with_the_closed_form():
    target = torch.randn(1, 2, 5, 6, generator=torch.Generator().manual_seed(0))
    precision = torch.tensor([[0.5, 0.2], [0.2, 0.3]])
    covariance = _prior(target, 1.0, 1.0)
    kernel = covariance(torch.eye(60).view(60, 2, 5, 6)).view(60, 60).double()
    noise = torch.kron(precision.inverse().contiguous(), torch.eye(30)).double()
    exact = kernel @ torch.linalg.solve(kernel + noise, target.flatten().double())
    found = _solve(target, precision.view(1, 2, 2, 1, 1), covariance)
    assert torch.allclose(found.flatten().double(), exact, atol=1e-3)


@pytest.mark.parametrize("size", [0.1, 3, 30, 3000])
def test_any_field_is_unfolded_and_can_then_be_inverted(size, tmp_path):
    wild = size * torch.randn(1, 2, 9, 13, generator=torch.Generator().manual_seed(1))
    nodes = unfold(wild, (8, 8))
    assert torch.equal(nodes, wild) == (size < 1)
    assert determinants(spread(nodes, (65, 97))[0]).min() > 0.19
    matrix, corners = np.array([[0, -2.0, 7], [-2, 0, 1]]), np.array([[0.0, 0], [96, 64]])
    Transform(matrix, nodes[0].double().numpy(), corners).save(tmp_path / "transform.json")
    transform = Transform.load(tmp_path / "transform.json")
    xs, ys = np.linspace(-20, 120, 31), np.linspace(-20, 90, 23)
    points = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    assert np.allclose(transform.grid(xs, ys).reshape(-1, 2), transform.to_moving(points))
    assert np.allclose(transform.to_fixed(transform.to_moving(points)), points, atol=0.01)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["bci", "mist_crops"])
def test_real_serial_sections_are_not_distorted(shared, name):
    for files in match_folders(
        shared / "data" / name / "HE", shared / "data" / name / "IHC"
    ).values():
        field = align(*(to_batch([read_image(file)]) for file in files)).field[0]
        assert (determinants(field) - 1).abs().median() < 0.1
