"""Finding a model's files, in a folder or on the hub, and naming their contents."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from disagg_core.errors import Reason, WorkerError
from disagg_core.spec import Model
from disagg_core.tokenizer import TOKENIZER_FILES
from disagg_worker.model.hub import Report, download_snapshot, download_weights, has_file

MODELOPT_FILE = "hf_quant_config.json"
_SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"
_SINGLE = f"model{_SUFFIX}"
_INDEX = f"model{_INDEX_SUFFIX}"
_SMALL_FILES = ["generation_config.json", MODELOPT_FILE, _INDEX, *TOKENIZER_FILES]


def locate(model: Model) -> Path:
    """The folder with the config and tokenizer. Weights come later, once the config is known to be usable."""
    if _is_local(model):
        folder = Path(model.name).expanduser().absolute()
        if folder.is_file():
            problem = f"{folder} is a file. Give a directory with config.json and safetensors weights."
            raise WorkerError(Reason.INVALID_MODEL, f"spec.model.name: {problem}")
        if not folder.is_dir():
            problem = f"there is no directory {folder}. In a pod, spec.model.claimName is at /models."
            raise WorkerError(Reason.INVALID_MODEL, f"spec.model.name: {problem}")
    else:
        folder = download_snapshot(model, _SMALL_FILES)
    for name in ["config.json"] if model.random_weights else ["config.json", "tokenizer.json"]:
        if not (folder / name).is_file():
            raise WorkerError(Reason.INVALID_MODEL, f"{model.name} has no {name}.")
    return folder


def weight_files(model: Model, folder: Path, report: Report) -> list[Path]:
    """Returns those that transformers takes: what the config names, the single file, or the shards."""

    def fetch(name: str, activity: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise WorkerError(
                Reason.INVALID_MODEL, f"{model.name} names {name}, which is outside its folder."
            )
        if not (_is_local(model) or (folder / name).is_file()):
            download_weights(model, folder, name, activity, report)
        if not (name.endswith((_SUFFIX, _INDEX_SUFFIX)) and (folder / name).is_file()):
            raise WorkerError(Reason.INVALID_MODEL, f"{model.name} has no {name}. Only safetensors are read.")
        return folder / name

    named = read_json(folder / "config.json").get("transformers_weights")
    entry = str(named or (_INDEX if _is_sharded(model, folder) else _SINGLE))
    names = _shards(fetch(entry, "Downloading the index")) if entry.endswith(_INDEX_SUFFIX) else [entry]
    return [fetch(name, f"Downloading weights {number}/{len(names)}") for number, name in enumerate(names, 1)]


def _is_sharded(model: Model, folder: Path) -> bool:
    if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
        return False
    try:
        return _is_local(model) or not has_file(model, folder, _SINGLE)
    except WorkerError:
        if all((folder / name).is_file() for name in _shards(folder / _INDEX)):
            return True  # a model that is in the cache starts without the hub
        raise


def _shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise WorkerError(Reason.INVALID_MODEL, f"{index.name} has no weight_map.")
    return sorted(set(map(str, weight_map.values())))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file does not exist."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise WorkerError(Reason.INVALID_MODEL, f"{path.name} is not a JSON object: {error}") from error


def content_hash(paths: list[Path]) -> str:
    def one(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor(8) as threads:
        return combined_hash(threads.map(one, paths))


def combined_hash(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def _is_local(model: Model) -> bool:
    return model.name.startswith(("/", ".", "~")) or Path(model.name).is_dir()
