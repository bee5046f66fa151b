"""A file for each family of models."""

from disagg_worker.model.models import llama, mistral, qwen2, qwen3

FAMILIES = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
}
"""The families that are served, by the `model_type` of their configs."""
