import json
from copy import deepcopy
from functools import cache
from statistics import mean, stdev

import numpy as np
import pytest
from evaluation_kit import noisy, texture
from scipy.stats import ttest_ind

from vstain.errors import VstainError
from vstain.evaluation.comparing import compare
from vstain.evaluation.evaluating import evaluate
from vstain.evaluation.formats import Cell, Table
from vstain.evaluation.results import describe
from vstain.tables import read_table


@cache
def result(name, sd, fold=0, seed=0, side=24, protocol="default"):
    real = [texture(10 * fold + n, side, side, brown=n / 4) for n in range(6)]
    # Images differ far more than methods do, so only a paired difference can tell those apart.
    stains = [noisy(pixels, sd * (1 + n), 9 * seed + n) for n, pixels in enumerate(real)]
    return evaluate(stains, real, None, protocol, ["psnr", "dab_kl", "dab_pearson"], name=name)


def rows(table):
    return {row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows}


def test_means_differences_and_ranks():
    runs = {
        name: [result(name, sd, fold, seed) for fold in (0, 1) for seed in (0, 1)]
        for name, sd in (("old", 2.2), ("new", 2))
    }
    table = rows(compare(runs["old"] + runs["new"]))
    psnr = {name: [each["psnr"] for each in results] for name, results in runs.items()}
    assert table["new"]["psnr ↑"] == Cell(
        pytest.approx(mean(psnr["new"])), stdev(psnr["new"]), best=True
    )
    difference = table["new minus old"]["psnr ↑"]
    assert difference.value == pytest.approx(mean(psnr["new"]) - mean(psnr["old"]))
    assert 0 < difference.interval[0] < difference.value < difference.interval[1] < 1.2
    assert table["new minus old"]["dab_pearson ↑"].interval and "Flat colour (control)" in table
    wins = sum(table["new"][column].best for column in ("psnr ↑", "dab_kl ↓", "dab_pearson ↑"))
    assert float(table["new"]["Rank ↓"]) == pytest.approx(2 - wins / 3, abs=0.01)
    assert "old minus new" in rows(compare(runs["old"] + runs["new"], baseline="new"))


def test_equal_methods_tie_however_their_rows_are_ordered():
    twin = deepcopy(result("a", 2)) | {"name": "b"}
    twin["images"].reverse()
    table = rows(compare([result("a", 2), twin]))
    assert table["a"]["Rank ↓"] == table["b"]["Rank ↓"] == "1.50"
    assert table["b minus a"]["psnr ↑"].interval == [0, 0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: result("b", 3, protocol="bci"), "differ in protocol"),
        (lambda: result("b", 3, side=48), "differ in image size"),
        (lambda: result("b", 3) | {"weights": {"vgg": "2"}}, "vgg weights"),
        (lambda: result("b", 3, fold=1), "same folds"),
        (lambda: result("a", 2), "repeats"),
        (lambda: result("b", 3) | {"format_version": 2}, "Upgrade"),
        (lambda: {"format_version": 1, "h_score": 3}, "not a result"),
    ],
)
def test_what_cannot_be_ranked_together_is_refused(other, message):
    with pytest.raises(VstainError, match=message):
        compare([result("a", 2) | {"weights": {"vgg": "1"}}, other()])


def test_the_command_writes_every_format(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, each in (
        ("a", result(None, 2)),
        ("b", result(None, 3)),
        ("c", result(None, 3, seed=1)),
    ):
        (tmp_path / f"{name}.json").write_text(json.dumps(each))
    outputs = "--out", "t.md", "--out", "t.csv", "--out", "t.tex"
    status, out, _ = cli("compare", "a.json", "+x|_%=b.json", "+x|_%=c.json", *outputs)
    assert status == 0 and "+x|_% minus a" in out
    assert r"| +x\|\_% | 2 |" in (tmp_path / "t.md").read_text(encoding="utf-8")
    latex = (tmp_path / "t.tex").read_text()
    assert (
        r"+x\textbar{}\_\% & 2 &" in latex and rf"\textbf{{{result(None, 2)['psnr']:.2f}}}" in latex
    )
    assert "'+x|_%,2," in (tmp_path / "t.csv").read_text()
    first = read_table(tmp_path / "t.csv", ["psnr", "psnr_sd", "psnr_low"])[0]
    assert float(first.cells["psnr"]) == result(None, 2)["psnr"]
    assert "vstain test RUN" in cli("compare", tmp_path)[2]


def test_markup_in_names_stays_text():
    table = Table(["Method"], [["[a](b)\n<i>"]])
    assert r"[a]\(b) \<i\>" in table.markdown() and "\n{}[a](b) " in table.latex()


@pytest.mark.parametrize("seeds", [2, 3])
def test_differences_cover_the_truth_when_seeds_vary(seeds, monkeypatch):
    monkeypatch.setattr("vstain.evaluation.intervals.RESAMPLES", 30)
    generator, base = np.random.default_rng(0), result("a", 2)

    def run(name):
        values = 2 * generator.normal() + generator.normal(size=6)
        images = [row | {"psnr": x} for row, x in zip(base["images"], values, strict=True)]
        only = {"higher_is_better": {"psnr": True}, "psnr": values.mean()}
        return base | only | {"name": name, "images": images}

    tables = (rows(compare([run(name) for name in "ab" * seeds])) for _ in range(200))
    ranges = [table["b minus a"]["psnr ↑"].interval for table in tables]
    assert 0.92 < np.mean([low < 0 < high for low, high in ranges]) < 0.995


def test_seeds_of_a_set_metric_are_not_paired():
    a, b = ([result(name, sd, seed=s) for s in range(3)] for name, sd in (("a", 2), ("b", 9)))
    welch = ttest_ind(*([r["dab_pearson"] for r in side] for side in (b, a)), equal_var=False)
    interval = rows(compare(a + b[::-1]))["b minus a"]["dab_pearson ↑"].interval
    assert interval == pytest.approx(list(welch.confidence_interval()))
    assert "and seed;" in str(compare(a + b)) and "and seed;" not in str(compare([a[0], b[0]]))


def test_the_same_images_are_not_two_folds():
    first, second = deepcopy(result("a", 2)), deepcopy(result("a", 2, fold=1))
    with pytest.raises(VstainError, match="neither seeds nor folds"):
        compare([first, result("a", 3) | {"test_set": "other"}])
    first["images"][0]["name"] = second["images"][0]["name"] = "tile"
    with pytest.raises(VstainError, match="both hold tile"):
        compare([first, second])


def test_registered_tests_are_marked_and_kept_apart():
    run = dict.fromkeys(("folder", "method", "recipe", "data"), "x")
    plain = result("a", 2) | {"run": run | {"registered": False}}
    registered = result("b", 3) | {"run": run | {"registered": True}}
    assert "registered" in describe(registered) and "registered" not in describe(plain)
    assert "registered" in str(compare([registered]))
    with pytest.raises(VstainError, match="differ in --registered"):
        compare([plain, registered])


def test_notes_are_carried_and_a_partial_metric_is_not_averaged():
    other = deepcopy(result("a", 2, seed=1)) | {"notes": ["It saw them."]}
    del other["higher_is_better"]["psnr"]
    table = compare([result("a", 2), other])
    assert "a: It saw them." in table.notes and str(rows(table)["a"]["psnr ↑"]) == "n/a"
