"""PAINT's tokenizer and head against plain statements of the paper, and its hybrids."""

import numpy as np
import pytest
import tifffile
import torch
from core_kit import PAINT, model, rows, same, step_of, tile, weights
from torch.nn import functional as F

import vstain
from vstain import VstainError
from vstain.components.tokenizers.residual import projection_of
from vstain.images import read_image, write_image
from vstain.sampling import Sampling, greedy
from vstain.tensors import to_tensor
from vstain.training.cache import FrozenCache
from vstain.training.folder import RunFolder
from vstain.training.parts import part_of

HE = tile()[..., :3]


@pytest.fixture
def paint():
    """With weights large enough that every path matters."""
    built = model(PAINT, head={"depth": 2})
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            if name.startswith(("head", "target_tokenizer.projections")):
                parameter.add_(0.3 * torch.randn_like(parameter))
    return built.requires_grad_(False)


def test_scales_share_projections_as_in_var():
    assert [projection_of(i, 10) for i in range(10)] == [0, 0, 1, 1, 1, 2, 2, 3, 3, 3]
    assert [projection_of(i, 9) for i in range(9)] == [0, 0, 1, 1, 2, 2, 2, 3, 3]


def test_quantisation_follows_algorithm_1(paint):
    tokenizer, latent = paint.target_tokenizer, 0.1 * torch.randn(2, 4, 8, 8)
    result, residual = tokenizer.quantize(latent), latent
    for scale, side in enumerate([2, 4, 8]):
        vectors = F.interpolate(residual, side, mode="area").permute(0, 2, 3, 1)
        tokens = (vectors[..., None, :] - tokenizer.codebook).norm(dim=-1).argmin(-1)
        assert torch.equal(result.tokens[scale], tokens)
        codes = F.interpolate(tokenizer.codebook[tokens].permute(0, 3, 1, 2), 8, mode="bicubic")
        residual = residual - (codes + tokenizer.projections[projection_of(scale, 3)](codes)) / 2
    torch.testing.assert_close(result.value, latent - residual)
    with pytest.raises(VstainError, match=r"grid is \(6, 6\).*last scale is 8"):
        tokenizer.quantize(latent[..., :6, :6])


@pytest.mark.parametrize(
    "kind",
    [{}, {"type": "fsq", "width": 4, "multipliers": [1], "levels": [3] * 4, "scales": [2, 4, 8]}],
)
def test_collapsed_codes_come_back_to_life(kind):
    tokenizer = model(PAINT, source_tokenizer=kind, target_tokenizer=kind).target_tokenizer.train()
    (tokenizer.mean if kind else tokenizer.codebook).fill_(9)
    history = [tokenizer.quantize(torch.randn(4, 4, 8, 8)) for _ in range(150)]
    assert history[0].stats["codes_used_8"] == pytest.approx(1)
    assert history[-1].stats["codes_used_8"] > 8
    assert history[-1].loss < 0.2 * history[0].loss


def free_run(paint, prior):
    logits = []
    paint.head.generate(prior, paint.target_tokenizer, lambda x: greedy(logits.append(x) or x))
    return logits, [greedy(scores) for scores in logits]


def test_cached_decoding_equals_uncached_and_teacher_forcing(paint):
    prior = torch.randn(2, 4, 8, 8)
    logits, tokens = free_run(paint, prior)
    torch.testing.assert_close(
        paint.head.logits(prior, tokens, paint.target_tokenizer), logits, atol=1e-4, rtol=1e-4
    )
    uncached = []
    for _ in tokens:
        uncached.append(
            greedy(paint.head.logits(prior, [*uncached, None], paint.target_tokenizer)[-1])
        )
    torch.testing.assert_close(uncached, tokens)


def test_no_token_sees_its_own_answer_or_a_finer_scale(paint):
    prior = torch.randn(1, 4, 8, 8)
    logits, tokens = free_run(paint, prior)
    for changed in range(3):
        others = [(t + 1) % 16 if scale == changed else t for scale, t in enumerate(tokens)]
        after = paint.head.logits(prior, others, paint.target_tokenizer)
        unmoved = [torch.allclose(a, b, atol=1e-4) for a, b in zip(after, logits, strict=True)]
        assert unmoved == [scale <= changed for scale in range(3)]


def test_attention_equals_a_dense_block_causal_mask(paint):
    block, x = paint.head.transformer.blocks[0], torch.randn(2, 9, 8)
    q, k, v = block.qkv(x).view(2, 9, 3, 2, 4).permute(2, 0, 3, 1, 4)
    scores = block.log_sharpness.exp() * F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
    level = torch.tensor([0, 0, 1, 1, 1, 2, 2, 2, 2])
    mixed = scores.masked_fill(level[:, None] < level, -torch.inf).softmax(-1) @ v
    torch.testing.assert_close(
        block._attend(x, [2, 3, 4], {}), block.out(mixed.transpose(1, 2).flatten(2))
    )


def test_the_start_map_places_the_first_scale(paint):
    prior = torch.randn(1, 4, 8, 8)
    assert not torch.allclose(
        free_run(paint, prior)[0][0], free_run(paint, prior.flip(3))[0][0], atol=1e-2
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1 / 6, 5 / 18]),
        ({"temperature": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_from_the_truncated_distribution(options, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(1, 100, 100, 4)
    drawn = Sampling(**options).chooser()(logits)
    np.testing.assert_allclose(
        torch.bincount(drawn.flatten(), minlength=4) / 1e4, expected, atol=0.015
    )


def test_staining_is_deterministic_and_sampling_is_seeded(paint):
    def sampled(**options):
        return paint.stain(HE, sampling=Sampling(**options))

    np.testing.assert_array_equal(paint.stain(HE), paint.stain(HE))
    np.testing.assert_array_equal(sampled(top_k=1), paint.stain(HE))
    np.testing.assert_array_equal(sampled(seed=1), sampled(seed=1))
    assert (sampled(seed=1) != sampled(seed=2)).any()
    batch = to_tensor(np.stack([HE[::-1], HE]), "cpu")
    torch.testing.assert_close(
        paint(batch, None, Sampling())[1:], paint(batch[1:], None, Sampling()), atol=1e-3, rtol=0
    )


def test_uncertainty_is_the_deviation_of_the_dab(paint, monkeypatch):
    assert paint.uncertainty(HE, 3).shape == (64, 64)
    assert paint.uncertainty(HE, 3).max() > 0.01
    assert paint.uncertainty(HE, 3, sampling=Sampling(top_k=1)).max() < 1e-6
    white = np.full((1, 2, 3), 255, np.uint8)
    stains = iter([white, np.array([[[176, 116, 87], [255, 255, 255]]], np.uint8)])
    monkeypatch.setattr(paint, "stain", lambda *_, **__: next(stains))
    np.testing.assert_allclose(paint.uncertainty(white, 2), [[0.6 / 2**0.5, 0]], atol=0.01)


def test_sampling_and_uncertainty_from_the_command(paint, cli, tmp_path):
    paint.save_pretrained(tmp_path / "model")
    write_image(tmp_path / "he.png", HE)
    given = tmp_path / "model", tmp_path / "he.png"
    assert (
        cli("stain", *given, tmp_path / "a.png", "--top-k", 3, "--seed", 2, "--device", "cpu")[0]
        == 0
    )
    expected = paint.stain(HE, sampling=Sampling(top_k=3, seed=2))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), expected)
    assert cli("uncertainty", *given, tmp_path / "u.tif", "--samples", 2)[0] == 0
    assert tifffile.imread(tmp_path / "u.tif").shape == (64, 64)
    assert cli("uncertainty", *given, tmp_path / "u.tif")[0] == 1


def test_with_gapbridge_the_tokens_come_from_the_target_pulled_back():
    aligned = tile(side=80, ihc="truth")
    shifted = np.dstack([aligned[8:72, 8:72, :3], aligned[8:72, 16:, 3:]])
    step = step_of([PAINT, "mixins/gapbridge"], [shifted], trained=["head"])
    step.field = torch.tensor([8.0, 0]).view(1, 2, 1, 1).expand(1, 2, 64, 64)
    aligned = aligned[8:72, 8:72].copy()
    aligned[:, :8, 6] = 0
    expected = step_of(PAINT, [aligned], trained=["head"])
    torch.testing.assert_close(step.aligned, expected.aligned, atol=1e-4, rtol=0)
    torch.testing.assert_close(step.target_code.tokens, expected.target_code.tokens)
    assert step.latent_mask[0, 0, 0].tolist() == [0] + [1] * 7


@pytest.fixture(scope="module")
def run(sections, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paint")
    vstain.train(
        [PAINT, "mixins/gapbridge", "mixins/prototype_style"], sections, folder, max_steps=3
    )
    return folder


def test_each_stage_changes_its_own_parts_and_no_others(run):
    names = list(RunFolder(run).recipe().stages)
    states = [RunFolder(run).load(name)["weights"] for name in names]
    parts = [
        "source_tokenizer",
        "target_tokenizer",
        "decoder",
        "registration",
        "translator",
        "style",
        "head",
    ]
    changed = {
        name: {part for part in parts if not same(part_of(before, part), part_of(after, part))}
        for name, before, after in zip(names[1:], states, states[1:], strict=False)
    }
    assert changed == {
        "ihc_tokenizer": {"target_tokenizer", "decoder"},
        "registration": {"registration"},
        "translator": {"translator", "style", "registration"},
        "head": {"head", "decoder", "target_tokenizer"},
    }
    frozen = [key for key in states[1] if "target_tokenizer" in key and ".decoder." not in key]
    assert all(torch.equal(states[1][key], states[-1][key]) for key in frozen)
    assert {"codes_used_2", "codes_used_4", "codes_used_8"} <= rows(run)[0].keys()
    assert vstain.build("paint", pretrained=run / "model").stain(HE).shape == HE.shape


def test_a_run_takes_finished_stages_from_another(run, sections, tmp_path):
    recipes = [PAINT, "mixins/gapbridge", "mixins/prototype_style"]
    reuse = {f"stages.{name}.reuse": str(run) for name in list(RunFolder(run).recipe().stages)[:-1]}
    vstain.train(recipes, sections, tmp_path / "a", max_steps=3, options=reuse)
    assert {row["stage"] for row in rows(tmp_path / "a")} == {"head"}
    assert same(weights(tmp_path / "a"), weights(run))
    faults = {
        "holds out": reuse | {"data.fold": 1},
        "another source_tokenizer": reuse | {"stages.he_tokenizer.reuse": None},
        "no finished stage": {"stages.head.reuse": str(tmp_path)},
    }
    for message, options in faults.items():
        with pytest.raises(VstainError, match=message):
            vstain.train(recipes, sections, tmp_path / message, max_steps=1, options=options)


def test_frozen_parts_are_not_run_again_and_the_cache_changes_nothing(
    sections, tmp_path, monkeypatch
):
    computed, get = [], FrozenCache.get

    def counting(self, name, keys, compute, device):
        return get(self, name, keys, lambda: computed.append(name) or compute(), device)

    monkeypatch.setattr(FrozenCache, "get", counting)
    options = {"data.flips": False, "stages.he_tokenizer.steps": 1, "stages.ihc_tokenizer.steps": 1}
    vstain.train(PAINT, sections, tmp_path / "a", max_steps=6, options=options)
    assert computed.count("prior") == 3  # six pairs in batches of two: the first epoch alone
    assert computed.count("target_tokenizer") == 2 * 3
    vstain.train(
        PAINT, sections, tmp_path / "b", max_steps=6, options=options | {"data.cache_gb": 0}
    )
    assert same(weights(tmp_path / "a"), weights(tmp_path / "b"))
