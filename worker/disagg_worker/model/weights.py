"""Weights by their checkpoint names, from safetensors or from seeded noise."""

import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from disagg_core.errors import Reason, WorkerError


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor: ...

    def check_all_taken(self) -> None: ...


class StoredWeights:
    def __init__(self, paths: list[Path], dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise WorkerError(Reason.INVALID_MODEL, f"{path.name} is damaged: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise WorkerError(Reason.INVALID_MODEL, f"The weights have no {name}.")
        tensor: Tensor = self._files.pop(name).get_tensor(name)
        if tensor.shape != shape:
            problem = f"{name} has the shape {tuple(tensor.shape)}, and config.json implies {shape}."
            raise WorkerError(Reason.INVALID_MODEL, problem)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            problem = f"{name} is stored as {tensor.dtype}, and quantisation is not implemented."
            raise WorkerError(Reason.INVALID_MODEL, problem)
        return tensor.to(self._device, self._dtype, copy=True)  # never a view of a file that may change

    def check_all_taken(self) -> None:
        """A weight that nothing uses stands for a feature that would silently be left out."""
        if left := [name for name in self._files if not name.endswith("rotary_emb.inv_freq")]:
            problem = (
                f"The weights have {len(left)} tensors that config.json does not explain, such as {left[0]}."
            )
            raise WorkerError(Reason.INVALID_MODEL, problem)


class RandomWeights:
    """The same in every process. Products keep their scale, so the output depends on the KV."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self.identity = f"random on {device.type} by torch {torch.__version__}"

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape, dtype=self._dtype, device=self._device)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self._device)
        return noise.mul_(1.5 * shape[-1] ** -0.5).to(self._dtype)

    def check_all_taken(self) -> None:
        pass
