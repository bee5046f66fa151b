"""Finding a model's files, in a folder or on the hub, and naming their contents."""

import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars
from tqdm import tqdm

from disagg_core.errors import Reason, WorkerError
from disagg_core.spec import Model
from disagg_core.worker_status import TOKENIZER_FILES, Progress

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SMALL_FILES = ["config.json", "generation_config.json", _INDEX, *TOKENIZER_FILES]

Report = Callable[[Progress], None]


def locate(model: Model) -> Path:
    """The folder with the config and tokenizer. Weights come later, once the config is known to be usable."""
    if _is_local(model):
        folder = Path(model.name).expanduser().absolute()
        if not folder.is_dir():
            raise WorkerError(Reason.INVALID_MODEL, f"spec.model.name: there is no directory {folder}.")
    else:
        with _hub_faults(model):
            disable_progress_bars()
            folder = Path(
                hub.snapshot_download(model.name, revision=model.revision, allow_patterns=_SMALL_FILES)
            )
    for name in ["config.json"] if model.random_weights else ["config.json", "tokenizer.json"]:
        if not (folder / name).is_file():
            raise WorkerError(Reason.INVALID_MODEL, f"{model.name} has no {name}.")
    return folder


def weight_files(model: Model, folder: Path, report: Report) -> list[Path]:
    index = read_json(folder / _INDEX)
    names = sorted(set(index["weight_map"].values())) if index else [_SINGLE]
    for number, name in enumerate(names, 1):
        if not _is_local(model):
            bar = _progress_bar(f"Downloading weights {number}/{len(names)}", report)
            with _hub_faults(model):
                # A snapshot's folder is named for its commit, which a branch may since have left.
                hub.hf_hub_download(model.name, name, revision=folder.name, tqdm_class=bar)
        if not (folder / name).is_file():
            raise WorkerError(Reason.INVALID_MODEL, f"{model.name} has no {name}. Only safetensors are read.")
    return [folder / name for name in names]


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
        return hashlib.sha256(b"".join(threads.map(one, paths))).hexdigest()[:16]


def _is_local(model: Model) -> bool:
    return model.name.startswith(("/", ".", "~")) or Path(model.name).is_dir()


def _progress_bar(activity: str, report: Report) -> Any:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), leave=False)

        def display(self, *args: Any, **options: Any) -> None:
            report(Progress(activity=activity, done=int(self.n), total=int(self.total or 0)))

    return Bar


@contextmanager
def _hub_faults(model: Model) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _hub_fault(model, error) from error


def _hub_fault(model: Model, error: BaseException) -> WorkerError:
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # why the hub could not make up for the cache
    status = getattr(getattr(error, "response", None), "status_code", None)
    advice = "Give a token with access in spec.model.tokenSecretRef, or in HF_TOKEN for `disagg up`."
    if isinstance(error, hub_errors.HFValidationError):
        return WorkerError(Reason.INVALID_MODEL, f"{model.name} is neither a directory nor a hub id.")
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return WorkerError(Reason.INVALID_MODEL, f"{model.name} has no revision {model.revision}.")
    if isinstance(error, hub_errors.RemoteEntryNotFoundError):
        return WorkerError(Reason.INVALID_MODEL, f"{model.name} has no safetensors weights.")
    # To someone without a token, the hub answers 401 for a repository that does not exist.
    unknown = type(error) is hub_errors.RepositoryNotFoundError and not hub.get_token()
    if status == 404 or unknown:
        return WorkerError(
            Reason.INVALID_MODEL, f"The hub has no model {model.name}. Is it private? {advice}"
        )
    if status in (401, 403):
        return WorkerError(Reason.MODEL_ACCESS_DENIED, f"The hub refused access to {model.name}. {advice}")
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    return WorkerError(Reason.HUB_UNREACHABLE, f"Could not download {model.name}: {cause}")
