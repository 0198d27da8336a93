import json
from copy import deepcopy
from functools import cache
from statistics import mean, stdev

import pytest
from evaluation_kit import noisy, texture

from vstain.errors import VstainError
from vstain.evaluation.comparing import compare
from vstain.evaluation.evaluating import evaluate
from vstain.evaluation.formats import Cell, Table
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
