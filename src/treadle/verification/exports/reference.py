"""The trained model in fp32, read from its checkpoint, which an export's weights and answers are compared with."""

from collections.abc import Mapping
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from treadle.models.lora import merging
from treadle.models.stock import Model, apply_family_fixes, stored_names, tensors_of
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Shape, read_whole
from treadle.runs.export.exportable import Exportable
from treadle.runtime.machine import memory_limit

HEADROOM = 1.25  # for activations, and for the largest tensor a few times over


def memory_shortage(source: SourceModel) -> str | None:
    """Return why the model does not fit in this machine's memory in fp32, or None if it does."""
    needed = HEADROOM * 4 * sum(weight.numel() for weight in source.architecture.parameters())
    free = psutil.virtual_memory().available
    if limit := memory_limit():
        free = min(free, limit - psutil.Process().memory_info().rss)
    if needed <= free:
        return None
    return f"the model needs {needed / 2**30:.1f} GiB of memory in fp32, and {max(free, 0) / 2**30:.1f} GiB are free"


class WeightReader:
    """Reads the trained model one weight at a time, in fp32, so that it need not fit in memory."""

    def __init__(self, origin: Exportable) -> None:
        self._weights = origin.weights.mergeable()
        self.source = self._weights.source
        self.skeleton = self.source.architecture
        self._names = stored_names(self.skeleton)

    def trained(self, path: str) -> Tensor:
        """Return a weight with its adapter merged."""
        return self._weights.read(*self._whole(path))

    def stored(self, path: str) -> Tensor:
        """Return a weight as the source model has it."""
        return self._weights.read_stored(*self._whole(path))

    def start(self, path: str) -> Tensor:
        """Return a weight as training began with it, which under QLoRA is rounded to NF4."""
        name, offset, _ = self._whole(path)
        return self.source.as_computed(name, self.stored(path), offset).float()

    def _whole(self, path: str) -> tuple[str, Shape, Shape]:
        shape = tuple(self.skeleton.get_parameter(path).shape)
        return self._names[path], (0,) * len(shape), shape


@torch.no_grad()
def load_reference(origin: Exportable) -> Model:
    """Return the source model on the CPU, with the checkpoint's tensors in place and its adapter merged."""
    lora = origin.weights.adapter
    source, trained = merging.mergeable(origin.source, origin.weights.tensors)
    model = source.load_whole(torch.float32)
    apply_family_fixes(model)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # transformers' SDPA path has no cap
    names = stored_names(model)
    for name, tensor in tensors_of(model):
        if name in trained:
            tensor.copy_(read_whole(trained[name]))
        elif lora and names[name] == name:
            adapter = {key: read_whole(trained[key]) for key in merging.beside(name, trained)}
            tensor.copy_(merging.merged(tensor, name, adapter, source, source.architecture, lora, (0,) * tensor.ndim))
    return model.requires_grad_(False).eval()


@torch.no_grad()
def log_probs_along(model: Model, prompt: list[int], answer: list[int]) -> Tensor:
    """Return the next token's log-probabilities before each token of a given answer, [len(answer), vocabulary]."""
    ids = torch.tensor([prompt + answer[:-1]])
    logits = model(
        input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, logits_to_keep=len(answer)
    ).logits
    return logits[0, -len(answer) :].float().log_softmax(-1)


@dataclass(frozen=True)
class Rounding:
    """How an export and its program round each parameter."""

    relative_errors: Mapping[str, float]
    # Rounding to a float type is not random: it takes a small update back to the source model's value.
    float_types: Mapping[str, torch.dtype]


@torch.no_grad()
def add_rounding_noise(model: Model, rounding: Rounding) -> None:
    """Round each weight to its float type, and add to each matrix a random error in proportion to each row's size."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name in rounding.float_types:
            weight.copy_(weight.to(rounding.float_types[name]))
        if weight.ndim > 1:
            size = weight.norm(dim=-1, keepdim=True) / weight.shape[-1] ** 0.5
            weight.addcmul_(torch.randn(weight.shape, generator=generator), size, value=rounding.relative_errors[name])
