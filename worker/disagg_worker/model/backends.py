"""Choosing the dtype and the back end for a device."""

import os
from typing import NamedTuple

import torch

from disagg_core.errors import Reason, WorkerError
from disagg_worker.kernels.interface import Backend
from disagg_worker.kernels.native import backend as native
from disagg_worker.kernels.native.build import BuildError, instruction_sets
from disagg_worker.kernels.reference.backend import ReferenceBackend
from disagg_worker.model.device import Device

_VARIABLE = "DISAGG_BACKEND"
_NAMES = ("native", "triton", "torch")


class Choice(NamedTuple):
    backend: Backend
    note: str | None = None
    """The native kernels' instruction set and threads, or why a CPU serves without them."""


def choose_dtype(asked: str, stored: str, device: Device) -> torch.dtype:
    """The dtype is in the fingerprint, so what `auto` gives on a kind of machine must never change."""
    interpreted = _wanted(device) == "triton" and _interprets_triton()
    if asked == "auto" and device.is_gpu:
        asked = "float16" if stored == "float16" else "bfloat16"
    elif asked == "auto":
        multiplies_bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        asked = "bfloat16" if multiplies_bfloat16 and not interpreted else "float32"
    if asked == "bfloat16" and interpreted:
        problem = "Triton's interpreter multiplies bfloat16 wrongly. Set spec.model.dtype to float32."
        raise WorkerError(Reason.INVALID_SPEC, problem)
    dtype: torch.dtype = getattr(torch, asked)
    return dtype


def choose_backend(device: Device, dtype: torch.dtype) -> Choice:
    match _wanted(device):
        case "triton":
            return Choice(_triton(device))
        case "torch":
            return Choice(ReferenceBackend())
    try:
        return _native(device, dtype)
    except BuildError as error:
        if _forced():
            raise WorkerError(Reason.INVALID_SPEC, f"{_VARIABLE} is native, but {error}") from error
        return Choice(ReferenceBackend(), str(error))


def _forced() -> str:
    name = os.environ.get(_VARIABLE, "").strip().lower()
    if name and name not in _NAMES:
        raise WorkerError(Reason.INVALID_SPEC, f"{_VARIABLE} is {name!r}. It takes {', '.join(_NAMES)}.")
    return name


def _wanted(device: Device) -> str:
    return _forced() or ("triton" if device.is_gpu or _interprets_triton() else "native")


def _interprets_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _native(device: Device, dtype: torch.dtype) -> Choice:
    if device.is_gpu:
        raise BuildError("the native kernels run only on a CPU. Set spec.device to cpu.")
    if dtype not in native.DTYPES:
        name = str(dtype).removeprefix("torch.")
        raise BuildError(f"the native kernels have no {name}. Set spec.model.dtype to bfloat16 or float32.")
    best = instruction_sets()[0]
    return Choice(native.NativeBackend(best, device.threads), f"{best.name}, threads: {device.threads}")


def _triton(device: Device) -> Backend:
    if not (device.is_gpu or _interprets_triton()):
        problem = f"{_VARIABLE} is triton, which on a CPU runs only with TRITON_INTERPRET=1."
        raise WorkerError(Reason.INVALID_SPEC, problem)
    from disagg_worker.kernels.triton.backend import TritonBackend

    if not device.is_gpu:
        return TritonBackend(processors=2)
    return TritonBackend(torch.cuda.get_device_properties(device.torch_device).multi_processor_count)
