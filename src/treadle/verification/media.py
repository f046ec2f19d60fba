"""Rows with media, packed, against the stock model on each whole row: its own merging, and its own positions."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.data.media.processor import MediaProcessor
from treadle.data.media.support import TOKEN_TYPES
from treadle.data.sample import Sample

ROWS = 2


def pick_samples(samples: Sequence[Sample], model_type: str) -> list[Sample]:
    """Return the shortest of the first rows for each mix of media, and at least two rows."""
    rows = [sample for sample in samples[:1000] if sample.media and _stock_takes(sample, model_type)]
    kinds = {frozenset(media.kind for media in row.media): row for row in sorted(rows, key=len, reverse=True)}
    picked = [*kinds.values(), *(row for row in sorted(rows, key=len) if row not in kinds.values())]
    return picked[: max(ROWS, len(kinds))]


def _stock_takes(sample: Sample, model_type: str) -> bool:
    """Return whether the stock model can run on this mix of media in one row."""
    kinds = [media.kind for media in sample.media]
    if model_type.startswith("glm") and len(set(kinds)) > 1:  # it takes a video's tokens for the image's
        return False
    return kinds.count("video") < 2  # it takes a row's videos either all with sound or all without


def avoid_inverted_audio_mask(model: Any) -> None:
    """Give Gemma 4's audio tower SDPA where it has that: there (transformers 5.17) eager attention inverts its mask."""
    for module in model.modules():
        if type(module).__name__ == "Gemma4AudioModel" and module._supports_sdpa:
            module.set_attn_implementation("sdpa")


@torch.no_grad()
def stock_log_probs(model: Any, sample: Sample, processor: MediaProcessor) -> Tensor:
    """Return the log-probabilities of a sample's targets, from the stock model's own forward pass."""
    parts = defaultdict(list)
    types = np.zeros(len(sample), np.int64)
    sound = False
    for media in sample.media:
        loaded = processor.load(media)
        sound |= media.kind == "video" and "input_features" in loaded.inputs
        for name, value in loaded.inputs.items():
            if name in TOKEN_TYPES:
                types[media.start : media.end] = value[0, loaded.span]
            elif name != "attention_mask":
                parts[name].append(value)
    tokens = torch.from_numpy(sample.tokens).long()[None]
    inputs: dict[str, Any] = {name: torch.from_numpy(_joined(values)) for name, values in parts.items()}
    inputs |= dict.fromkeys(TOKEN_TYPES, torch.from_numpy(types)[None]) | {"use_audio_in_video": sound}
    inputs = {name: value for name, value in inputs.items() if name in inspect.signature(model.forward).parameters}
    logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, **inputs).logits[0]
    scored = torch.from_numpy(sample.weights > 0)
    return logits[scored].log_softmax(-1).gather(1, torch.from_numpy(sample.targets).long()[scored, None])[:, 0]


def _joined(values: list[Any]) -> Any:
    """Pad the arrays to one shape and join them, as the processor does for a batch."""
    shape = np.max([value.shape for value in values], 0)
    return np.concatenate([np.pad(v, [(0, 0), *((0, gap) for gap in (shape - v.shape)[1:])]) for v in values])
