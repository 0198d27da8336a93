"""Model folders, on disk and on the Hugging Face Hub. Nothing in one is ever executed."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from vstain import __version__
from vstain.card import model_card
from vstain.errors import VstainError
from vstain.files import PathLike, atomic, check_format, read_json, write_json, write_text
from vstain.info import ModelInfo, ModelSpec

FORMAT_VERSION = 1
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
_MARK = {"library": "vstain"}


def save(folder: Path, spec: ModelSpec, info: ModelInfo, weights: Mapping[str, Tensor]) -> None:
    """Write a model folder. An earlier model there is replaced, and nothing else is."""
    taken = [name for name in (WEIGHTS, CONFIG, CARD) if (folder / name).exists()]
    if taken and not _is_ours(folder / WEIGHTS):
        raise VstainError(f"{folder / taken[0]} is not a vstain model's. Save to an empty folder.")
    config = {
        "format_version": FORMAT_VERSION,
        "vstain_version": __version__,
        "model": spec.model_dump(exclude_none=True),
        "info": info.model_dump(),
    }
    with atomic(folder / WEIGHTS) as partial:
        save_file({key: value.contiguous() for key, value in weights.items()}, partial, _MARK)
        partial.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
        # New weights must never be read with an old config.
        (folder / CONFIG).unlink(missing_ok=True)
    write_text(folder / CARD, model_card(spec, info))
    write_json(folder / CONFIG, config)


def _is_ours(weights: Path) -> bool:
    try:
        with safe_open(weights, "pt") as file:
            return file.metadata() == _MARK
    except (SafetensorError, FileNotFoundError):
        return False


def locate(source: PathLike, revision: str | None = None, token: str | None = None) -> Path:
    """The model folder that a folder, a run's folder or a Hub repo stands for."""
    path = Path(source).expanduser()
    if path.is_dir():
        for folder in (path, path / "model"):
            if (folder / CONFIG).is_file():
                return folder
        raise VstainError(
            f"{path} is not a model folder: it has no {CONFIG}. A finished run has one in model/."
        )
    if path.exists():
        raise VstainError(f"{path} is a file. Give the model's folder.")
    # A mistyped local path is not sent to the Hub.
    if not isinstance(source, str) or len(path.parts) != 2 or Path(path.parts[0]).exists():
        raise VstainError(
            f"There is no model folder {source}, and it is not a Hub name (org/repo)."
        )
    from huggingface_hub import hf_hub_download

    try:
        config = Path(hf_hub_download(source, CONFIG, revision=revision, token=token))
        check_format(read_json(config), FORMAT_VERSION, config)
        # The cache's folder is named after the commit, which keeps the two files together.
        hf_hub_download(source, WEIGHTS, revision=config.parent.name, token=token)
    except VstainError:
        raise
    except Exception as error:
        raise VstainError(
            f"{source} is not a folder, and the Hugging Face Hub did not give it: {_cause(error)} "
            "Check the name and the network; a private repo needs `hf auth login`."
        ) from error
    return config.parent


def load(folder: Path) -> tuple[ModelSpec, ModelInfo, dict[str, Tensor]]:
    config = read_json(folder / CONFIG)
    check_format(config, FORMAT_VERSION, folder / CONFIG)
    spec = ModelSpec.check(config.get("model"), f"The model in {folder / CONFIG}")
    info = ModelInfo.check(config.get("info"), f"The info in {folder / CONFIG}")
    try:
        return spec, info, load_file(folder / WEIGHTS)
    except (SafetensorError, FileNotFoundError) as error:
        raise VstainError(
            f"{folder / WEIGHTS} is missing or damaged ({error}). Copy or download it again."
        ) from error


def push(folder: Path, repo_id: str, private: bool = True, token: str | None = None) -> str:
    """Upload a model folder's three files, and nothing else in it, as one commit."""
    from huggingface_hub import HfApi

    api = HfApi(token=token, library_name="vstain", library_version=__version__)
    try:
        repo = api.create_repo(repo_id, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=repo.repo_id,
            folder_path=folder,
            allow_patterns=[CONFIG, WEIGHTS, CARD],
            commit_message="Add model",
        )
    except Exception as error:
        raise VstainError(
            f"Could not push to {repo_id}: {_cause(error)} "
            "Check the network, and log in with `hf auth login` and a token that may write."
        ) from error
    return str(repo)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
