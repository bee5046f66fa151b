"""The angles of rotary position embeddings."""

import math

import torch
from torch import Tensor

from disagg_worker.model.architecture import Architecture


def rope_table(config: Architecture, length: int) -> Tensor:
    """Returns [positions, cos or sin, head size / 2], from float32 angles as in training."""
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, config.head_size, 2) / config.head_size)
    if scaling := config.rope_scaling:
        # Waves that turn often within the original context stay, and those that barely turn are stretched.
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    angles = torch.outer(torch.arange(length).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
