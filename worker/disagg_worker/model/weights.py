"""Weights by their checkpoint names, from safetensors or from seeded noise."""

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

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """`shape` is the whole tensor's."""

    def check_all_taken(self) -> None: ...

    def identity(self) -> str: ...


class StoredWeights:
    def __init__(self, paths: list[Path], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._paths = paths
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise WorkerError(Reason.INVALID_MODEL, f"{path.name} is damaged: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        if name not in self._files:
            raise WorkerError(Reason.INVALID_MODEL, f"The weights have no {name}.")
        stored = self._files.pop(name).get_slice(name)
        if (found := tuple(stored.get_shape())) != shape:
            problem = f"{name} has the shape {found}, and config.json implies {shape}."
            raise WorkerError(Reason.INVALID_MODEL, problem)
        tensor: Tensor = stored[part or slice(None)]
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            problem = f"{name} is stored as {tensor.dtype}, and quantisation is not implemented."
            raise WorkerError(Reason.INVALID_MODEL, problem)
        # Never a view of a file that may change.
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def check_all_taken(self) -> None:
        """A weight that nothing uses stands for a feature that would silently be left out."""
        if left := [name for name in self._files if not name.endswith("rotary_emb.inv_freq")]:
            problem = (
                f"The weights have {len(left)} tensors that config.json does not explain, such as {left[0]}."
            )
            raise WorkerError(Reason.INVALID_MODEL, problem)

    def identity(self) -> str:
        return content_hash(self._paths)


class RandomWeights:
    """The same in every process. Products keep their scale, so the output depends on the KV."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape, dtype=self.dtype, device=self.device)
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self.device)
        return noise[part].mul(1.5 * shape[-1] ** -0.5).to(self.dtype)

    def check_all_taken(self) -> None:
        pass

    def identity(self) -> str:
        """CUDA's generator deals its numbers out by multiprocessor, so two kinds of GPU may differ."""
        on_gpu = self.device.type == "cuda"
        device = torch.cuda.get_device_name(self.device) if on_gpu else self.device.type
        return f"random on {device} by torch {torch.__version__}"
