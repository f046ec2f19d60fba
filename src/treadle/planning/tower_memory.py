"""Estimates the activations of a model's towers. They cannot be traced, because their inputs come from a processor."""

import copy
import functools
import math
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from treadle.models.stock import ConfigKey, Model, blocks_of, towers_of

# The side of the images that Gemma 3n's processor gives its convolutional tower. Its config does not have it.
CONVOLUTION_PIXELS = 768


def tower_activations(model: Model, tokens: float, recompute: str, dtype: torch.dtype) -> tuple[float, float]:
    """Estimate the bytes that the towers save for `tokens` of media, and those that one block needs briefly."""
    saved = 0.0
    transient = 0.0
    for path, tower in towers_of(model).items():
        for block, widths in zip(blocks_of(tower), _output_widths(model.config, path, tower), strict=True):
            outputs = [width * tokens * dtype.itemsize for width in widths]
            whole = 2 * sum(outputs)
            transient = max(transient, whole)
            if outputs and any(weight.requires_grad for weight in block.parameters()):
                saved += {"none": whole, "selective": sum(outputs) + outputs[0]}.get(recompute, outputs[0])
    return saved, transient


def _output_widths(config: Any, path: str, tower: Any) -> list[list[float]]:
    """Return for each block the numbers that each of its matmuls or convolutions puts out, for one decoder token."""
    if hasattr(tower, "timm_model"):
        sizes = _convolution_outputs(ConfigKey.of(config.vision_config, False))
        return [[size / config.vision_soft_tokens_per_image for size in block] for block in sizes]
    positions = _frames_per_token(config.audio_config) if "audio" in path else patches_per_token(config)
    return [
        [len(weight) * positions for weight in block.parameters() if weight.ndim == 2] for block in blocks_of(tower)
    ]


def patches_per_token(config: Any) -> float:
    """Return how many of the vision tower's patches become one token of the decoder."""
    vision = getattr(config, "vision_config", None)
    if vision and (tokens := getattr(config, "mm_tokens_per_image", None)):
        return float((vision.image_size // vision.patch_size) ** 2 / tokens)
    for holder in (vision, config):
        for key in ("spatial_merge_size", "pooling_kernel_size", "scale_factor", "downsample_factor"):
            if side := getattr(holder, key, None):
                return float(side**2)
        for key in ("downsample_ratio", "pixel_shuffle_ratio"):
            if ratio := getattr(holder, key, None):
                return float(ratio**-2)
    return 4


def _frames_per_token(audio_config: Any) -> float:
    """Return how many positions of the audio tower become one token. Gemma 4's subsamples before its blocks."""
    return 1 if audio_config.model_type == "gemma4_audio" else 4


@functools.cache
def _convolution_outputs(key: ConfigKey) -> list[list[int]]:
    """Run a convolutional tower on the meta device, and return the sizes of its blocks' outputs for one image."""
    with torch.device("meta"), torch.no_grad():
        tower = AutoModel.from_config(copy.deepcopy(key.config))
        sizes: list[list[int]] = [[] for _ in blocks_of(tower)]
        for block, own in zip(blocks_of(tower), sizes, strict=True):
            for layer in (module for module in block.modules() if isinstance(module, nn.Conv2d)):
                layer.register_forward_hook(lambda _, x, y, own=own: own.append(math.prod(y.shape)))
        tower(pixel_values=torch.empty(1, 3, CONVOLUTION_PIXELS, CONVOLUTION_PIXELS), do_pooling=False)
    return sizes
