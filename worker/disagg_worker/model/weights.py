"""Weights by their checkpoint names, from safetensors or from seeded noise."""

import re
import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from disagg_core.errors import Reason, WorkerError
from disagg_worker.model.files import content_hash

Part = tuple[slice, ...]


class Weights(Protocol):
    dtype: torch.dtype
    device: torch.device

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Returns None if no such tensor is stored."""

    def take(self, name: str, *shape: int, part: Part = (), dtype: torch.dtype | None = None) -> Tensor:
        """`shape` is the whole tensor's. The result has the model's dtype, unless another is given."""

    def leave(self, pattern: str) -> None:
        """Accepts that nothing takes the remaining tensors whose whole names match."""

    def check_all_taken(self) -> None: ...

    def identity(self) -> str: ...

    def source(self) -> str:
        """Names the files as they were when they were opened, and raises if they have changed since."""


class StoredWeights:
    def __init__(self, paths: list[Path], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._paths = paths
        self._versions = list(map(_version, paths))
        self._files: dict[str, tuple[Any, str]] = {}  # with the tensor's name in that file
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise WorkerError(Reason.INVALID_MODEL, f"{path.name} is damaged: {error}") from error
            self._files |= {_full_name(name): (file, name) for name in file.keys()}  # noqa: SIM118
        self._untaken = set(self._files)

    def shape(self, name: str) -> tuple[int, ...] | None:
        if name not in self._files:
            return None
        file, stored_name = self._files[name]
        return tuple(file.get_slice(stored_name).get_shape())

    def take(self, name: str, *shape: int, part: Part = (), dtype: torch.dtype | None = None) -> Tensor:
        if name not in self._files:
            raise WorkerError(Reason.INVALID_MODEL, f"The weights have no {name}.")
        if (found := self.shape(name)) != shape:
            problem = f"{name} has the shape {found}, and config.json implies {shape}."
            raise WorkerError(Reason.INVALID_MODEL, problem)
        self._untaken.discard(name)
        file, stored_name = self._files[name]
        tensor: Tensor = file.get_slice(stored_name)[part or slice(None)]
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            problem = f"{name} is stored as {tensor.dtype}, and quantisation is not implemented."
            raise WorkerError(Reason.INVALID_MODEL, problem)
        # Never a view of a file that may change.
        return tensor.to(self.device, dtype or self.dtype, copy=True, memory_format=torch.contiguous_format)

    def leave(self, pattern: str) -> None:
        self._untaken -= {name for name in self._untaken if re.fullmatch(pattern, name)}

    def check_all_taken(self) -> None:
        """A weight that nothing uses stands for a feature that would silently be left out."""
        self._files.clear()  # which closes them
        if left := sorted(name for name in self._untaken if not name.endswith("rotary_emb.inv_freq")):
            problem = (
                f"The weights have {len(left)} tensors that config.json does not explain, such as {left[0]}."
            )
            raise WorkerError(Reason.INVALID_MODEL, problem)

    def identity(self) -> str:
        return content_hash(self._paths)

    def source(self) -> str:
        for path, version in zip(self._paths, self._versions, strict=True):
            if _version(path) != version:
                raise WorkerError(Reason.CRASHED, f"{path.name} changed while it was being loaded.")
        return repr(self._versions)


def _version(path: Path) -> tuple[object, ...]:
    """A blob of the hub's cache is named by its hash, and pods that download it at once each replace it."""
    stat = path.stat()
    target = path.resolve()
    if "blobs" in target.parts[-3:-1] and path.is_symlink():
        return (target.name,)
    return stat.st_size, stat.st_mtime_ns


def _full_name(name: str) -> str:
    """A multimodal checkpoint has a longer prefix, and one saved without its head's class has none."""
    name = re.sub(r"^(model\.)?language_model\.", "", name)
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


class RandomWeights:
    """The same in every process. Products keep their scale, so the output depends on the KV."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def shape(self, name: str) -> tuple[int, ...] | None:
        return None

    def take(self, name: str, *shape: int, part: Part = (), dtype: torch.dtype | None = None) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape, dtype=dtype or self.dtype, device=self.device)[part]
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self.device)
        return noise[part].mul(1.5 * shape[-1] ** -0.5).to(dtype or self.dtype)

    def leave(self, pattern: str) -> None:
        pass

    def check_all_taken(self) -> None:
        pass

    def source(self) -> str:
        return "random"

    def identity(self) -> str:
        """CUDA's generator deals its numbers out by multiprocessor, so two kinds of GPU may differ."""
        on_gpu = self.device.type == "cuda"
        device = torch.cuda.get_device_name(self.device) if on_gpu else self.device.type
        return f"random on {device} by torch {torch.__version__}"
