"""SmolLM2-360M in bfloat16, 8 bits and 4 bits: memory, perplexity, and one stream's speed.

Weights are rounded to the nearest, in groups of 32 as in llama.cpp, with the head in 8 bits on both sides.
"""

import functools
import math
import re
import shutil
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from benchmarks.llama_server import llama_server
from benchmarks.pairs import THREADS, compare, heading, processor, rate
from benchmarks.serving import model_name
from benchmarks.throughput import Way, complete
from tests.support.client import Client, greedy
from tests.support.manifests import AGGREGATED, manifest
from tests.support.models import change_json, smol_folder
from tests.support.quantized import LINEAR, compressed_tensors, rounded
from tests.support.up import Up

SIZE = "360M"
PEERS = {8: "Q8_0", 4: "Q4_0"}
LENGTHS = ((16, 128), (128, 64))  # tokens in and out
TEXTS, TEXT_TOKENS = ("compound", "execmodel", "types", "import"), 1024  # of Python's language reference


def write_checkpoint(source: Path, folder: Path, bits: int) -> Path:
    body, head = (compressed_tensors("pack-quantized", num_bits=each, group_size=32) for each in (bits, 8))
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    for name in list(filter(re.compile(f"{LINEAR}|lm_head.weight").fullmatch, tensors)):
        form = head if name.startswith("lm_head") else body
        parts = form.spell(rounded(tensors.pop(name), form.args, torch.bfloat16))
        tensors |= {f"{name.removesuffix('weight')}{key}": part for key, part in parts.items()}
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    groups = body.config["config_groups"] | {
        "head": head.config["config_groups"]["group_0"] | {"targets": ["lm_head"]}
    }
    config = body.config | {"config_groups": groups, "ignore": []}
    change_json(folder / "config.json", tie_word_embeddings=False, quantization_config=config)
    return folder


def serve(folder: Path, kv_dtype: str = "auto") -> Up:
    model = {"dtype": "bfloat16", "kvDtype": kv_dtype, "maxLength": 2048}
    document = manifest(folder, model=model, gen={"kvCache": {"maxTokens": 2048}}, **AGGREGATED)
    return Up(document, OMP_NUM_THREADS=str(THREADS[-1]))


def quality(name: str, server: Client, tokenizer) -> str:
    """Returns a row with the engine's private memory before its first request, and the perplexity."""
    megabytes = psutil.Process(server.worker("gen")["enginePids"][0]).memory_full_info().uss / 1e6
    logprobs = []
    for text in TEXTS:
        answer = server.ask(greedy(tokenizer.encode(topics[text])[:TEXT_TOKENS], 1, echo=True, logprobs=0))
        logprobs += answer.choices[0]["logprobs"]["token_logprobs"][1:-1]
    return f"| {name} | {megabytes:.0f} | {math.exp(-sum(logprobs) / len(logprobs)):.3f} |"


def speeds(name: str, ours: Client, against: str, theirs: Client, program: str) -> None:
    for length, count in LENGTHS:
        sides = [
            rate(functools.partial(complete, Way(SIZE, each, "", 0), server, 1, length, count))
            for each, server in (("disagg", ours), (program, theirs))
        ]
        compare(f"{name}, {length} in and {count} out", "tokens/s", sides[0], against, sides[1])


def main(scratch: Path) -> None:
    source = smol_folder(model_name(SIZE))
    tokenizer = AutoTokenizer.from_pretrained(source)
    with serve(source, "float8") as up:
        rows = [quality("bfloat16, with KV in float8", up, tokenizer)]
    with serve(source) as plain:
        rows.insert(0, quality("bfloat16", plain, tokenizer))
        for bits, kind in PEERS.items():
            with serve(write_checkpoint(source, scratch / kind, bits)) as up:
                rows.append(quality(f"{bits} bits", up, tokenizer))
                speeds(f"{bits} bits", up, "bfloat16", plain, "disagg")
                if not shutil.which("llama-server"):
                    print("llama-server is not on the PATH, so it has no rows.", file=sys.stderr)
                    continue
                with llama_server(source, kind, THREADS[-1]) as peer:
                    speeds(f"{bits} bits", up, f"llama-server, {kind}", peer, "llama-server")
    print("\n| Weights | The engine's memory, MB | Perplexity |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    heading(processor())
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
