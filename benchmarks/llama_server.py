"""llama.cpp's server on the same unquantised weights."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
from safetensors.torch import load_file

from benchmarks.listening import listening
from disagg_worker.model.config import read_config
from tests.support.client import Client


def write_gguf(folder: Path, path: Path, dtype: str) -> None:
    shape, writer = read_config(folder).architecture, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_rope_freq_base(shape.rope_theta)
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # its RoPE turns neighbours, where ours turns halves
            tensor = tensor.unflatten(0, (-1, 2, shape.head_size // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[dtype if tensor.dim() == 2 else "F32"]
        data = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def llama_server(weights: Path, dtype: str, threads: int) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(weights, path := Path(folder, "smol.gguf"), dtype)
        options = f"--host 127.0.0.1 --port {{port}} -np 16 -c 4096 --cache-ram 0 --threads {threads}"
        command = "llama-server", "--model", str(path), *options.split()
        with listening(*command, stderr=subprocess.DEVNULL) as (url, _):
            yield Client(url)
