"""Models to test with, and transformers as the judge of their answers."""

import json
import random
from pathlib import Path

import tokenizers
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 320
EOS = 1
TIE = 0.001
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
QWEN_EXPERTS = {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
GRANITE = {
    "attention_bias": True,
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GLM = {
    "head_dim": 24,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 2.5,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3 moe, with a dense layer": (
        "qwen3_moe",
        QWEN_EXPERTS | {"mlp_only_layers": [0], "attention_bias": True},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "granite": ("granite", GRANITE | {"mlp_bias": True}),
    "granite moe": ("granitemoe", GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "glm-4 moe": ("glm4_moe", GLM),
}


def smol_folder(name=SMOL):
    return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))


def prompt_of(length, seed=0):
    return random.Random(f"{length}/{seed}").choices(range(2, VOCABULARY), k=length)


def tiny_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "prefill and decode run on separate workers, and every request ends in tokens or in an error that "
    backend.train_from_iterator(
        [text + "names the cause; each block has one owner and comes back once"], trainer
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE)


def write_tiny_model(folder, family="llama", seed=0, **changes):
    """Its weights are large enough that its output depends on its KV, and no norm or bias is neutral."""
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16384,
        "bos_token_id": 0,
        "eos_token_id": EOS,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | changes))
    generator = torch.Generator().manual_seed(seed)
    corrections = [(name, buffer) for name, buffer in model.named_buffers() if "correction" in name]
    for name, parameter in [*model.named_parameters(), *corrections]:
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + 0.2 * noise if "norm" in name else 0.2 * noise
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_shards(folder):
    """Replaces a model's single file of weights with shards and their index."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="200KB")
    (folder / "model.safetensors").unlink(missing_ok=True)


class Reference:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    @torch.inference_mode()
    def logits(self, prompt, output):
        """What transformers makes of the tokens before each one of `output`."""
        return self.model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]

    def is_exact(self, prompt, output, margin=TIE):
        """Whether each token is the greedy one, or ties with it."""
        if max(output) >= self.model.config.vocab_size:
            return False
        logits = self.logits(prompt, output)
        return bool((logits.max(-1).values - logits[range(len(output)), output] <= margin).all())

    def assert_exact(self, prompt, output, count=None):
        assert len(output) == (count or len(output)) > 0
        assert self.is_exact(prompt, output), f"wrong tokens after a prompt of {len(prompt)}: {output}"

    def assert_all_exact(self, prompts, outputs, count):
        for prompt, output in zip(prompts, outputs, strict=True):
            self.assert_exact(prompt, output, count)

    def greedy(self, prompt, count):
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return self.model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
