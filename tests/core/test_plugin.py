"""docs/extending.md, followed as it is written."""

import re
import shlex
import sys
import tomllib

import pytest
from core_kit import REPO

from vstain import registries
from vstain.training.folder import RunFolder

PAGE = (REPO / "docs/extending.md").read_text()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The page's files on the path, with the entry points that pip would write for them."""
    for name, text in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.S | re.M):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    project = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]
    ((group, entries),) = project["entry-points"].items()
    (tmp_path / "mylab-0.1.dist-info").mkdir()
    (tmp_path / "mylab-0.1.dist-info/METADATA").write_text("Name: mylab\nVersion: 0.1\n")
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (tmp_path / "mylab-0.1.dist-info/entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    registries.plugins.cache_clear()
    yield tmp_path
    registries.plugins.cache_clear()
    registries.DISCRIMINATORS.module_dict.pop("pixel", None)
    sys.modules.pop("mylab", None)


def test_the_page_leads_to_an_ablation(installed, sections, cli):
    (installed / "DATA").symlink_to(sections)
    printed = []
    for line in re.search(r"```sh\n(.*?)```", PAGE, re.S)[1].splitlines():
        status, out, error = cli(*shlex.split(line)[1:])
        assert status == 0, error
        printed.append(out)
    assert "Judges each pixel's colour alone." in printed[0]
    assert "base" in printed[-1]
    assert "pixel" in printed[-1]
    state = RunFolder(installed / "runs/pixel").load("translator")["live"]
    assert state["losses.adversarial.critic.layers.0.weight"].shape == (32, 3, 1, 1)


def test_a_broken_plugin_is_named(installed, cli):
    (installed / "mylab/__init__.py").write_text("import a_module_that_is_absent")
    status, _, error = cli("list", "losses")
    assert status == 1
    assert "plugin 'mylab' failed to load" in error
