import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from evaluation_kit import discs, noisy, texture
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from vstain import backbones
from vstain.errors import VstainError
from vstain.metrics import distributions
from vstain.metrics.base import measure_all
from vstain.registries import METRICS

extended = pytest.mark.extended


def batch(*images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def build(key, **derived):
    return METRICS.build({"type": key}, device=torch.device("cpu"), **derived)


def figure(key, predicted, real):
    metric = build(key)
    return metric.summarise(metric.measure(batch(*predicted), batch(*real)))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Files in the layout of the standard weights that are not on the Hub, accepted by hash."""
    import torchvision

    folder = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    inception = backbones.pretrained(distributions.IMAGENET).state_dict()
    inception |= {"fc.weight": torch.zeros(1008, 2048), "fc.bias": torch.zeros(1008)}
    alexnet = torchvision.models.alexnet().features.state_dict(prefix="features.")
    with pytest.MonkeyPatch.context() as patch:
        for name, tensors in (("ALEXNET", alexnet), ("FID_INCEPTION", inception)):
            torch.save(tensors, folder / name)
            sha256 = backbones.file_hash(folder / name)
            patch.setattr(backbones, name, replace(getattr(backbones, name), sha256=sha256))
        yield [folder / "ALEXNET", folder / "FID_INCEPTION"]


def needs_weights(key):
    return key.startswith(("lpips", "phv", "fid", "kid"))


@pytest.mark.parametrize(
    "key", [pytest.param(k, marks=[extended] * needs_weights(k)) for k in METRICS.classes()]
)
def test_contract(key, request):
    files = request.getfixturevalue("stand_ins") if needs_weights(key) else ()
    metric = build(key, weight_files=files)
    real = batch(*(texture(seed, 40, 56, brown=0.3 + seed / 4) for seed in range(3)))
    wrong = batch(*(noisy(texture(9 + seed, 40, 56, 1 - seed / 2), 30) for seed in range(3)))
    untouched = real.clone(), wrong.clone()
    rows = metric.measure(wrong, real)
    assert len(rows) == 3 and rows.isfinite().all() and not rows.requires_grad
    assert metric.per_image == (rows.ndim == 1)
    alone = metric.measure(wrong[1:2], real[1:2])
    torch.testing.assert_close(alone, rows[1:2], atol=2e-3 if "phv" in key else 1e-4, rtol=1e-3)
    assert torch.equal(real, untouched[0]) and torch.equal(wrong, untouched[1])
    gain = metric.summarise(metric.measure(real, real)) - metric.summarise(rows)
    assert (gain > 0) == metric.higher_is_better and gain != 0
    assert isinstance(metric.summarise(alone), float)
    for level in (0, 255):
        flat = torch.full((1, 3, metric.smallest, metric.smallest), level, dtype=torch.uint8)
        assert metric.measure(flat, flat).isfinite().all()
    assert bool(metric.weights()) == needs_weights(key)
    assert type(metric).__doc__.splitlines()[0].endswith(".")


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(11, 300), st.integers(11, 300), st.sampled_from([0.5, 5, 200]), st.booleans())
def test_ssim_and_psnr_equal_scikit_image(height, width, sd, glass):
    real = np.full((height, width, 3), 243, np.uint8) if glass else texture(1, height, width)
    real[:, : width // 3] //= 4
    predicted = noisy(real, sd)
    gaussian = {"gaussian_weights": True, "use_sample_covariance": False}
    for key, options in (("ssim", {}), ("ssim_gaussian", gaussian)):
        expected = structural_similarity(predicted, real, channel_axis=2, **options)
        assert figure(key, [predicted], [real]) == pytest.approx(expected, abs=2e-5)
    expected = peak_signal_noise_ratio(predicted, real)
    assert figure("psnr", [predicted], [real]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("side", [20, 300])
def test_ssim_of_an_expanded_colour(side):
    real = texture(2, side, side)
    flat = torch.tensor([200, 180, 90], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, side, side)
    expected = structural_similarity(flat[0].permute(1, 2, 0).numpy(), real, channel_axis=2)
    assert build("ssim").measure(flat, batch(real)).item() == pytest.approx(expected, abs=1e-5)


def test_identical_and_tiny_images():
    assert figure("psnr", [texture(0)], [texture(0)]) == 100
    with pytest.raises(VstainError, match="7 px"):
        figure("ssim", [texture(0, 6, 9)], [texture(0, 6, 9)])


def test_dab_metrics_have_known_values():
    def image(brown_rows, colour=(176, 116, 87)):
        pixels = np.full((10, 10, 3), 255, np.uint8)
        pixels[:brown_rows] = colour
        return pixels

    pair = [image(2)], [image(6)]
    assert figure("dab_iod_error", *pair) == pytest.approx(0.4 * 0.6, abs=0.002)
    assert figure("dab_dice", *pair) == pytest.approx(2 * 2 / (2 + 6))
    assert figure("dab_dice", [image(0)], [image(0)]) == 1
    assert figure("dab_kl", *pair) == pytest.approx(stats.entropy([2, 8], [6, 4]), abs=1e-5)
    assert figure("dab_kl_reverse", *pair) == pytest.approx(stats.entropy([6, 4], [2, 8]), abs=1e-5)
    rows = np.arange(10)
    assert figure("dab_pearson_pixels", *pair) == pytest.approx(
        np.corrcoef(rows < 2, rows < 6)[0, 1]
    )
    ours, theirs = [1, 4, 3, 8], [2, 3, 5, 6]
    expected = stats.pearsonr(ours, theirs).statistic
    assert figure("dab_pearson", map(image, ours), map(image, theirs)) == pytest.approx(expected)
    assert math.isnan(figure("dab_pearson", [image(1)] * 4, map(image, theirs)))
    # The darkest tenth follows the intensity, whatever the area.
    faint, strong = (212, 172, 149), (176, 116, 87)
    ours = image(8, faint), image(2, strong), image(7, faint)
    theirs = image(2, faint), image(8, strong), image(3, faint)
    assert figure("dab_pearson_top10", ours, theirs) == pytest.approx(1)


def test_dab_metrics_do_not_see_the_glass():
    bright, grey = (discs([0, 1, 2, 3], across=2, white=white)[0] for white in (255, 178))
    assert figure("dab_iod_error", [bright], [grey]) < 0.002


def test_shared_features_are_extracted_once():
    metrics, calls = {key: build(key) for key in ("dab_dice", "dab_kl", "psnr")}, []
    maps = metrics["dab_kl"].extract
    metrics["dab_dice"].extract = metrics["dab_kl"].extract = lambda x: calls.append(1) or maps(x)
    one, other, real = (batch(texture(seed)) for seed in range(3))
    rows = measure_all(metrics, {"one": one, "other": other}, real)
    assert len(calls) == 3
    assert all(torch.equal(rows["other", k], m.measure(other, real)) for k, m in metrics.items())


@pytest.mark.parametrize("count", [10, 200, 4500])
def test_fid_and_kid_formulas_equal_torch_fidelity(count):
    from torch_fidelity import metric_fid, metric_kid

    generator = torch.Generator().manual_seed(0)
    first = torch.rand(count, 24, generator=generator)
    second = first * 1.2 + torch.rand(count, 24, generator=generator) / 2
    moments = (metric_fid.fid_features_to_statistics(x.double()) for x in (first, second))
    (fid,) = metric_fid.fid_statistics_to_metric(*moments, False).values()
    assert distributions.frechet_distance(first, second) == pytest.approx(fid, rel=1e-6)
    options = {"kid_subsets": 1 if count < 1000 else 8, "kid_subset_size": min(count, 1000)}
    kid, _ = metric_kid.kid_features_to_metric(first, second, verbose=False, **options).values()
    tolerance = 1e-4 if count < 1000 else 0.02
    assert distributions.kernel_distance(first, second) == pytest.approx(kid, rel=tolerance)


def test_weights_are_never_random(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "other.pth").write_bytes(b"not these")
    for key in ("fid", "kid_pytorch", "lpips_alex"):
        with pytest.raises(VstainError, match=r"Download https://.*--weights"):
            build(key, weight_files=[tmp_path / "other.pth"])
    with pytest.raises(VstainError, match=r"other\.pth is damaged"):
        backbones.check_weight_files([tmp_path / "other.pth"])


@extended
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("key", "net"), [("lpips", "vgg"), ("lpips_alex", "alex")])
def test_lpips_equals_the_library(key, net, stand_ins):
    import lpips

    reference = lpips.LPIPS(net=net, pnet_rand=True, verbose=False)
    vgg = net == "vgg"
    trained = (
        backbones.pretrained(backbones.VGG16).state_dict() if vgg else torch.load(stand_ins[0])
    )
    convolutions = [value for name, value in trained.items() if name.startswith("features")]
    reference.net.load_state_dict(dict(zip(reference.net.state_dict(), convolutions, strict=True)))
    x, y = (batch(texture(seed, 64, 80), texture(seed + 1, 64, 80)) for seed in (0, 2))
    expected = reference(x / 255, y / 255, normalize=True).flatten().detach()
    measured = build(key, weight_files=stand_ins).measure(x, y)
    torch.testing.assert_close(measured, expected, atol=1e-6, rtol=1e-4)


@extended
def test_fid_and_kid_equal_torch_fidelity(stand_ins):
    import torch_fidelity
    from torch_fidelity import metric_fid

    class Images(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index]

    x, y = (batch(*(texture(s + 9 * b, 330, 350, b) for s in range(4))) for b in (0, 1))
    expected = torch_fidelity.calculate_metrics(
        **{"input1": Images(x), "input2": Images(y), "fid": True, "kid": True},
        **{"kid_subset_size": 4, "kid_subsets": 1, "cuda": False, "cache": False, "verbose": False},
        feature_extractor_weights_path=str(stand_ins[1]),
        save_cpu_ram=True,
    )
    fid, kid = (build(key, weight_files=stand_ins) for key in ("fid", "kid"))
    rows = fid.measure(x, y)
    assert fid.summarise(rows) == pytest.approx(expected[metric_fid.KEY_METRIC_FID], rel=1e-4)
    assert kid.summarise(rows) == pytest.approx(
        expected["kernel_inception_distance_mean"], rel=1e-3
    )


@extended
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_features_equal_pytorch_fid(stand_ins, monkeypatch):
    from pytorch_fid import inception

    monkeypatch.setattr(
        inception, "load_state_dict_from_url", lambda *_, **__: torch.load(stand_ins[1])
    )
    x = batch(texture(0, 330, 350))
    (expected,) = inception.InceptionV3().eval()(x / 255)
    ours = build("fid_pytorch", weight_files=stand_ins).extract(x)
    torch.testing.assert_close(ours, expected.flatten(1), atol=1e-3, rtol=1e-3)


@extended
def test_phv_follows_its_definition_on_torchvision():
    import torchvision

    network = torchvision.models.resnet50().eval().requires_grad_(False)
    network.load_state_dict(backbones.pretrained("resnet50.tv_in1k").state_dict())
    images = texture(0, 96, 96), texture(1, 96, 96)
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    maps = torch.nn.Sequential(*list(network.children())[:4])(
        normalise((batch(*images) / 255 + 1) / 2)
    )
    for stage in range(1, 5):
        maps = getattr(network, f"layer{stage}")(maps)
        expected = ((maps[0] - maps[1]).mean((1, 2)).abs() > 0.01).float().mean().item()
        assert figure(f"phv_{stage}", images[:1], images[1:]) == pytest.approx(expected, abs=0.002)
