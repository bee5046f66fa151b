"""A file for each family of models."""

from disagg_worker.model.models import glm4_moe, granite, llama, mistral, mixtral, qwen2, qwen3, qwen3_moe

FAMILIES = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "mixtral": mixtral.FAMILY,
    "granite": granite.FAMILY,
    "granitemoe": granite.MOE_FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
}
"""The families that are served, by the `model_type` of their configs."""
