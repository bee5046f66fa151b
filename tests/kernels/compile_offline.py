"""Compiles exactly what the back end would launch, for a GPU that is not there. Prints lines of JSON."""

import dataclasses
import itertools
import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from disagg_worker.kernels.interface import (
    GELU_TANH,
    SILU,
    UNSCALED,
    AttentionShape,
    AttentionSpec,
    DeltaShape,
    HeadNorm,
    LatentNorm,
    RouterTerms,
    Routing,
    WideNorm,
)
from disagg_worker.kernels.triton.backend import TritonBackend
from disagg_worker.model.quantization.matrices import stacked
from disagg_worker.plan import LogitsProcessors
from tests.support.kernels import (
    CODINGS,
    REFERENCE,
    batch_of,
    empty_cache,
    random_quantized,
    random_rule,
    scattered,
    state_spans,
)

# Between them, these use every entry of the attention kernels' tile tables.
SHAPES = {
    "SmolLM2-135M": (torch.bfloat16, 9, 3, 64, 576, False),
    "Llama-3.1-8B": (torch.bfloat16, 32, 8, 128, 4096, False),
    "Qwen3-0.6B in float16": (torch.float16, 16, 8, 128, 1024, True),
    "heads of 256": (torch.bfloat16, 8, 4, 256, 2048, False),
    "heads of 32 in float32": (torch.float32, 4, 2, 32, 128, False),
    "SmolLM2-135M in float32": (torch.float32, 9, 3, 64, 576, False),
    "Llama-3.1-8B in float32": (torch.float32, 32, 8, 128, 4096, False),
    "heads of 256 in float32": (torch.float32, 8, 4, 256, 2048, False),
}


EXPERTS = {
    "Qwen3-30B-A3B": (torch.bfloat16, 128, Routing(chosen=8), 2048, 768),
    "groups in float32": (
        torch.float32,
        160,
        Routing(chosen=8, sigmoid=True, groups=8, chosen_groups=4),
        512,
        96,
    ),
}

QUANTIZED = {
    "quantised": (torch.bfloat16, CODINGS, (1, 100, 4096)),
    "quantised in float32": (torch.float32, ["nvfp4"], [1]),
}
HYBRIDS = {"hybrids": (torch.bfloat16,), "hybrids in float32": (torch.float32,)}


def attention_launches(shape, norm=None, sinks=None, kv_dtype=None):
    found = []
    backend, size = TritonBackend(132, found.append), shape.head_size
    batch = batch_of(scattered([(5, 1), (0, 2)], 16), 16, "cpu", backend.partitioner(shape))
    cache = empty_cache(
        2, shape.kv_heads, size, 16, kv_dtype or shape.dtype, kind="latent" if shape.latent else "full"
    ).by_layer()[1]
    query = torch.empty(3, shape.heads, size, dtype=shape.dtype)
    rope = torch.empty(8, 2, (size - (shape.latent or 0)) // 2)
    if shape.latent:
        backend.write_latent(
            query, query[0], cache, batch, rope, LatentNorm(query[0, 0, : shape.latent], 1e-6), UNSCALED
        )
    else:
        backend.rope_and_write(
            query.new_empty(3, shape.heads + 2 * shape.kv_heads, size), cache, batch, rope, norm, UNSCALED
        )
    for each in (batch, dataclasses.replace(batch, decode_only=True)):
        backend.attention(query, cache, each, AttentionSpec(size**-0.5, shape.window, sinks, shape.latent))
    return found


def hybrid_launches(dtype):
    """Those of gpt-oss, Gemma 4, DeepSeek V3, MiniMax M2 and Qwen3.5, where they differ from a Llama's."""
    x = torch.empty(3, 8192, dtype=dtype)
    found = attention_launches(AttentionShape(64, 8, 64, dtype, window=128), sinks=torch.empty(64))
    found += attention_launches(AttentionShape(32, 4, 512, dtype), HeadNorm(x[0], x[1], 1e-6, values=True))
    found += attention_launches(AttentionShape(128, 1, 576, dtype, latent=512))
    backend, norm = TritonBackend(132, found.append), WideNorm(x[0, :7168], 6144, 1024, 1, 1e-6)
    backend.wide_norm(x, backend.square_sums(x, norm), norm)
    backend.activate(x, GELU_TANH)
    backend.gate(x, x, silu=True)
    backend.soft_cap(x, 30)
    shape = DeltaShape(16, 2, 128, 128, 4)
    batch = batch_of(state_spans([(5, 1), (0, 2)]), 16, "cpu", backend.partitioner(shape))
    backend.delta_rule(x, x, random_rule(shape), torch.empty(4, 16, shape.state_size), batch)
    return found


def quantized_launches(dtype, names, rows):
    """The dense product and the grouped one, and attention over a cache in float8."""
    found = []
    backend = TritonBackend(132, found.append)
    for name, tokens in itertools.product(names, rows):
        matrix, x = random_quantized(name, 256, 2880, dtype), torch.empty(tokens, 2880, dtype=dtype)
        backend.linear(x, backend.pack_matrix(matrix))
        routes = REFERENCE.route(torch.rand(tokens, 4), Routing(chosen=2), RouterTerms(), range(4))
        backend.grouped_linear(x, backend.pack_matrix(stacked([matrix] * 4, "")), routes, by_token=True)
    for shape in (AttentionShape(32, 8, 128, dtype), AttentionShape(16, 1, 576, dtype, latent=512)):
        found += attention_launches(shape, kv_dtype=torch.float8_e4m3fn)
    return found


def launches(dtype, heads, kv_heads, size, hidden, normed):
    found = []
    backend, x = TritonBackend(132, found.append), torch.empty(3, hidden, dtype=dtype)
    backend.rms_norm(x, x[0], 1e-5)
    backend.rms_norm(x, x[0], 1e-5, x)
    backend.activate(x, SILU)
    norm = HeadNorm(x[0], x[1], 1e-6) if normed else None
    found += attention_launches(AttentionShape(heads, kv_heads, size, dtype), norm)
    logits = x.new_empty(1, 151936)
    tokens = backend.sample(
        logits, np.zeros((1, 4), np.float32), np.zeros((1, 2), np.int32), LogitsProcessors()
    )
    backend.logprobs(logits, tokens, 2)
    return found


def expert_launches(dtype, count, routing, hidden, inner):
    """Those of a decode, and of a prefill."""
    found = []
    backend = TritonBackend(132, found.append)
    gate_up, down = (
        torch.empty(count, *shape, dtype=dtype) for shape in ((2 * inner, hidden), (hidden, inner))
    )
    for tokens in (1, 4096):
        x = torch.empty(tokens, hidden, dtype=dtype)
        terms = RouterTerms(*torch.empty(2, count)) if routing.sigmoid else RouterTerms()
        routes = backend.route(x.new_empty(tokens, count), routing, terms, range(count))
        bias = x.new_empty(count, 2 * inner) if routing.sigmoid else None
        middle = backend.grouped_linear(x, backend.pack_matrix(gate_up, bias), routes, by_token=True)
        outputs = backend.grouped_linear(middle[:, :inner], backend.pack_matrix(down), routes, by_token=False)
        backend.combine(outputs, routes, x if routing.sigmoid else None)
    return found


def compile_launch(launch, target):
    """Specialises on the arguments as a real launch does, since alignment decides how loads are pipelined."""
    kernel, backend = launch.kernel, make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = bind(*launch.args, **launch.options)
    options, signature, constants, attributes = kernel._pack_args(
        backend, launch.options, bound, specialization, options
    )
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)


def resources(compiled):
    """Registers, and the bytes of stack that take what does not fit in them."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return {name.lower(): int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", usage)}


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    cases = [
        (launches, SHAPES),
        (expert_launches, EXPERTS),
        (hybrid_launches, HYBRIDS),
        (quantized_launches, QUANTIZED),
    ]
    for make, name, shape in ((make, *each) for make, shapes in cases for each in shapes.items()):
        for launch in make(*shape):
            compiled = compile_launch(launch, target)
            facts = {
                "shape": name,
                "kernel": launch.kernel.__name__,
                "half": shape[0].itemsize == 2,
                "queries": launch.options.get("QUERIES"),
                "keys": launch.options.get("KEYS"),
                "head_size": launch.options.get("SIZE"),
                "kv_bytes": launch.args[4].itemsize if launch.kernel.__name__ == "_attention" else None,
                "latent": bool(launch.options.get("REST")),
                "shared": compiled.metadata.shared,
                "tensor_cores": "mma" in compiled.asm["ptx"],
                "wide_loads": bool(re.search(r"ld\.global\.v4\.b32|cp\.async\.cg", compiled.asm["ptx"])),
            } | resources(compiled)
            print(json.dumps(facts), flush=True)
