import json
import os
import subprocess
import sys
import threading

import pytest
import torch
from core_kit import PAINT, PRINTER, model, same
from hub_server import TOKEN, Hub
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import vstain
from vstain import VstainError


@pytest.fixture
def folder(tmp_path):
    stainer = model(PRINTER)
    stainer.info = stainer.info.model_copy(
        update={
            "marker": "<b>ER|",
            "data": "Cohort",
            "licence": "CC BY 4.0",
            "mpp": 0.25,
            "validation": {"psnr": 21.5, "n": 7},
        }
    )
    stainer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_a_folder_loads_whole_with_no_flags(folder):
    assert {path.name for path in folder.iterdir()} == {
        "config.json",
        "model.safetensors",
        "README.md",
    }
    for loaded in (
        vstain.from_pretrained(folder.parent),
        vstain.build("printer", pretrained=folder),
    ):
        assert same(loaded.cpu().state_dict(), model(PRINTER).state_dict())
        assert (loaded.info.mpp, loaded.training) == (0.25, False)
    # Defaults are written out, so that a later change of default leaves stored models alone.
    assert json.loads((folder / "config.json").read_text())["model"]["translator"]["downs"] == 2


def test_the_card_has_the_facts_and_keeps_text_as_text(folder):
    card = ModelCard.load(folder / "README.md")
    assert card.data.library_name == "vstain"
    for fact in (
        "Research use only",
        "Cohort",
        "CC BY 4.0",
        "0.25 µm/px",
        "psnr | 21.5",
        "7 validation",
    ):
        assert fact in card.text
    assert r"| Marker | \<b\>ER\| |" in card.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(format_version=2), "format version 2.*Upgrade"),
        (lambda c: c.pop("format_version"), "not written by vstain"),
        (lambda c: c["model"]["translator"].update(type="os.system"), "Unknown translator"),
        (lambda c: c["model"]["translator"].update(blocks=2), "block2.* is missing"),
        (lambda c: c["model"]["translator"].update(blocks=0), "block1.* is unexpected"),
        (lambda c: c["model"]["translator"].update(width=8), r"is \(4, 3, 7, 7\), not \(8"),
        (lambda c: c["info"].update(downsample=0), "downsample"),
    ],
)
def test_loading_is_strict(folder, change, message):
    edit(folder, change)
    with pytest.raises(VstainError, match=message):
        vstain.from_pretrained(folder)


def test_wrong_folders_and_damaged_weights_are_named(folder):
    with pytest.raises(VstainError, match="holds a 'printer' model, not 'paint'"):
        vstain.build("paint", pretrained=folder)
    with pytest.raises(VstainError, match="no model folder"):
        vstain.from_pretrained(str(folder / "typo"))
    tensors = load_file(folder / "model.safetensors")
    save_file(dict(list(tensors.items())[1:]), folder / "fewer")
    (folder / "fewer").replace(folder / "model.safetensors")
    with pytest.raises(VstainError, match="is missing"):
        vstain.from_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(VstainError, match=r"model\.safetensors is missing or damaged"):
        vstain.from_pretrained(folder)


def test_saving_never_overwrites_a_stranger(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(VstainError, match="not a vstain model's"):
        model(PRINTER).save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


CLIENT = """
import sys, vstain, vstain.cli
printer, paint, out = sys.argv[1:]
vstain.from_pretrained(paint).push_to_hub("lab/paint")
vstain.build("paint", pretrained="lab/paint").save_pretrained(out)
for attempt in (
    lambda: vstain.from_pretrained("lab/absent"),
    lambda: vstain.from_pretrained(paint).push_to_hub("lab/refused", token="hf_wrong"),
):
    try:
        attempt()
    except vstain.VstainError as error:
        print(error)
vstain.cli.main(["push", printer, "lab/printer", "--public"])
"""


def test_the_round_trip_through_the_real_client(folder, tmp_path):
    model(PAINT).save_pretrained(tmp_path / "paint")
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.files["lab/paint", "modeling.py"] = b"raise SystemExit(9)"
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("HF_")
        } | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", CLIENT, folder, tmp_path / "paint", tmp_path / "back"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        hub.shutdown()
    assert done.returncode == 0, done.stderr
    absent, refused, address = done.stdout.splitlines()
    assert "lab/absent" in absent
    assert "lab/refused" in refused
    assert "hf_wrong" not in refused
    assert address == f"{hub.url}/lab/printer"
    private = {
        repo: made.get("private") or made.get("visibility") == "private"
        for repo, made in hub.created.items()
    }
    assert private == {"lab/paint": True, "lab/printer": False}
    assert hub.fetched == {"config.json", "model.safetensors"}
    for path in (tmp_path / "paint").iterdir():
        assert (tmp_path / "back" / path.name).read_bytes() == path.read_bytes()
        assert hub.files["lab/paint", path.name] == path.read_bytes()
