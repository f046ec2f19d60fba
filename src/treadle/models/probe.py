"""What an architecture allows, found by running it on random weights rather than from a list of families.

Tensors of one shape share their memory, so even the largest model is probed in about the room of one layer.
"""

import functools
import logging
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.attention import AttentionCall, AttentionRule, reference
from treadle.kernels.head import LogitTransform
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.backends import GPU_PACKAGES
from treadle.kernels.sparse_attention import entries_per_token, with_sparse
from treadle.models.attention import Unpackable, reads_mask, use_packed_attention
from treadle.models.families.own_attention import adaptable_attention_of
from treadle.models.last_layer import prune_last_layer
from treadle.models.mixers.finding import MixerTraits, find_mixers
from treadle.models.mixers.packing import mark_mixers, mixing, pack_mixers
from treadle.models.mixers.state_size import recurrent_state_bytes
from treadle.models.moe import experts_of
from treadle.models.network import run_stock
from treadle.models.patching import intercepting
from treadle.models.rope_scaling import table_limits
from treadle.models.routes.choice import RouteLayout
from treadle.models.sparse.modules import shrink_budgets
from treadle.models.stock import ConfigKey, Model, language_model_of, layers_of, replace_parameters, skeleton
from treadle.models.tiling.tiles import TokenDims
from treadle.models.tiling.token_wise import Role, find_token_wise, recording_calls
from treadle.runtime.errors import InputError, first_line


@dataclass(frozen=True)
class ModelTraits:
    """What `probe` found out about an architecture."""

    calls: list[AttentionCall]  # what its layers ask of attention
    unpackable: str | None  # why samples cannot share a forward pass
    logit_transform: LogitTransform | None  # None if the head is more than a linear layer, a scale and a cap
    modifies_matmul_outputs: bool  # it changes a matmul's output in place, which selective checkpointing cannot save
    plain_layers: bool  # each layer gives the next just one tensor
    prunable: bool = False  # its last layer can leave out the tokens without targets
    token_wise: dict[Role, TokenDims] = field(default_factory=dict)  # the modules that can run in tiles
    mixers: dict[Role, MixerTraits] = field(default_factory=dict)  # the modules that mix tokens, other than attention
    recurrent_bytes: int = 0  # the state that they hold for one sequence in a sampler
    routes: RouteLayout | None = None  # set by `with_routes`, if the sampler's routing is to be replayed

    @property
    def kv_elements_per_token(self) -> int:
        """The size of one token's keys and values, and of its share of compressed ones, over all layers."""
        return sum(
            call.key_heads * (call.key_size + call.value_size) + round(call.key_size * entries_per_token(call.rule))
            for call in self.calls
            if call.rule.kv_layer is None
        )

    def slot_bytes(self, length: int, dtype: torch.dtype) -> int:
        """Return the size of a sampler's state for a sequence of `length` tokens."""
        route_bytes = self.routes.token_bytes if self.routes else 0
        return (self.kv_elements_per_token * dtype.itemsize + route_bytes) * length + self.recurrent_bytes

    def slots_in(self, memory: float, length: int, dtype: torch.dtype) -> int:
        """Return how many sequences' states fit in a fifth of a device's memory."""
        return max(1, int(0.2 * memory / max(1, self.slot_bytes(length, dtype))))


def probe(config: Any, trust_remote_code: bool, longest: int, device: torch.device) -> ModelTraits:
    """Run the architecture on a few tokens, and return its traits. `longest` is the length of the longest sample."""
    length_dependence = _length_dependence(config, longest)
    try:
        with without_fallback_warnings():
            return _probe(ConfigKey.of(config, trust_remote_code), length_dependence, device)
    except Exception as error:
        package = _gpu_package_in(error)
        if package is None or device.type != "cpu":
            raise
        raise InputError(
            "model.name: the model cannot run on a CPU, because this version of transformers calls the GPU kernels "
            f"of {package} on any device. Upgrade transformers, or uninstall {package}"
        ) from None


@contextmanager
def without_fallback_warnings() -> Iterator[None]:
    """Hide transformers' warnings that its scans are slow. A run has its own scans, and prints which they are."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "falling back to its reference" not in record.getMessage()

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _gpu_package_in(error: Exception) -> str | None:
    """Return which of `GPU_PACKAGES` the error was raised under, if any."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if package := GPU_PACKAGES.get(frame.f_globals.get("__name__", "").partition(".")[0]):
            return package
    return None


@functools.cache  # a run's policy, reference and sampler mostly share one config
def _probe(key: ConfigKey, length_dependence: str | None, device: torch.device) -> ModelTraits:
    model = with_random_weights(skeleton(key.config, key.trust_remote_code), device).eval()
    shrink_budgets(model)
    vocabulary = model.get_input_embeddings().weight.shape[0]

    def sample(length: int) -> Sample:
        return Sample.from_labels((np.arange(length) * length + 11) % vocabulary, np.ones(length))

    alone = Pack.of([[sample(7)]]).to(device)
    packed = Pack.of([[sample(5)], [sample(7)]]).to(device)
    calls: list[AttentionCall] = []
    with torch.no_grad():
        with recording_calls(model) as module_calls:
            modifies_matmul_outputs, plain_layers = _watch_layers(model, alone)
        token_wise = find_token_wise(model, module_calls, len(alone.tokens))
        logit_transform = _find_logit_transform(model, alone)
        mixers = {} if _has_own_attention(model) else find_mixers(model, module_calls, len(alone.tokens))
        mark_mixers(model, mixers)
        unpackable = length_dependence or _unpackable_reason(model, alone, packed, calls)
        prunable = not unpackable and _prunable(model, device)
    return ModelTraits(
        calls,
        unpackable,
        logit_transform,
        modifies_matmul_outputs,
        plain_layers,
        prunable,
        token_wise,
        mixers,
        recurrent_state_bytes(model, mixers),
    )


def with_random_weights(model: Model, device: torch.device) -> Model:
    """Give a skeleton random weights on `device`. Weights of one shape share their memory."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(100_003, generator=generator).to(device)  # a prime, so that rows do not repeat

    @functools.cache
    def values(shape: torch.Size, bias: bool) -> Tensor:
        if len(shape) < 2:
            return torch.full(shape, 0.0 if bias else 1.0, device=device)
        count = shape[-2] * shape[-1]
        return (noise * shape[-1] ** -0.5).repeat(count // len(noise) + 1)[:count].view(shape[-2:]).expand(shape)

    def overlapping_rows(rows: int, width: int) -> Tensor:
        return (noise * width**-0.5).repeat((rows + width) // len(noise) + 1).as_strided((rows, width), (1, 1))

    # A table that is only looked up needs no memory for each row. Gemma's per-layer embeddings would take 11 GB.
    ends = {*model.get_input_embeddings().parameters(), *(model.get_output_embeddings() or nn.Module()).parameters()}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)} - ends
    replace_parameters(
        model,
        {
            p: overlapping_rows(*p.shape) if p in tables else values(p.shape, name.endswith("bias"))
            for name, p in model.named_parameters()
        },
    )
    model.set_experts_implementation("eager")
    return model.to(device)


def _watch_layers(model: Model, pack: Pack) -> tuple[bool, bool]:
    """Return whether the layers change a matmul's output in place, and whether each of them returns one tensor."""
    matmul_outputs: list[tuple[Tensor, int]] = []  # each with its version counter when it was made
    layer_outputs: list[Any] = []
    with ExitStack() as hooks:
        for layer in layers_of(model):
            hooks.enter_context(layer.register_forward_hook(lambda _, x, y: layer_outputs.append(y)))
            for linear in (module for module in layer.modules() if type(module) is nn.Linear):
                hook = linear.register_forward_hook(lambda _, x, y: matmul_outputs.append((y, y._version)))
                hooks.enter_context(hook)
        run_stock(model, pack, None)
    expert_bias = any(stack.has_bias for stack in experts_of(model).values())  # added to the grouped matmul in place
    modified = any(output._version != version for output, version in matmul_outputs)
    return expert_bias or modified, all(map(torch.is_tensor, layer_outputs))


def _has_own_attention(model: Model) -> bool:
    """Return whether the model attends without transformers' interface. A purely recurrent one has no such heads."""
    decoder = language_model_of(model)
    return not decoder._can_set_attn_implementation() and hasattr(decoder.config, "num_attention_heads")


def _unpackable_reason(model: Model, alone: Pack, packed: Pack, calls: list[AttentionCall]) -> str | None:
    """Return why the model cannot be packed, or None, and collect its attention calls in `calls`.

    A sample that follows another in a pack must get the logits that it has alone, under the model's own attention.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        calls.append(
            AttentionCall(replace(rule, module=None), query.shape[1], key.shape[-1], value.shape[-1], key.shape[1])
        )
        return with_sparse(reference)(query, key, value, layout, rule)

    if _has_own_attention(model) and not adaptable_attention_of(layers_of(model)):
        return "it has its own attention code"
    expected = run_stock(model, alone, None).logits[0]
    try:
        pack_mixers(model)
        if alone.tokens.device.type != "cpu":  # the stock mixers' GPU kernels round more than is allowed below
            with mixing(alone.layout):
                expected = run_stock(model, alone, None).logits[0]
        use_packed_attention(model)
        found = run_stock(model, packed, attend).logits[0, -len(expected) :]
        calls.clear()
        run_stock(model.train(), packed, attend)  # shows whether it asks for dropout
    except Unpackable as reason:
        return str(reason)
    except Exception as error:  # whatever a model does with a mask that is no tensor
        if reads_mask(error):
            return "its code computes with the attention mask"
        return f"it fails on a pack ({first_line(error)})"
    if not ((found - expected).norm(dim=-1) <= 1e-3 * expected.norm(dim=-1)).all():
        return "a sample's result depends on the one before it"
    return None


def _prunable(model: Model, device: torch.device) -> bool:
    """Return whether `prune_last_layer` leaves the logits at the targets as they are."""
    pack = Pack.of([[Sample.from_labels(np.arange(first, first + 6), [0, 0, 1, 0, 1, 1])] for first in (3, 4)])
    pack = pack.to(device)
    expected = run_stock(model.eval(), pack, reference).logits[0, pack.scored]
    prune_last_layer(model)
    try:
        found = run_stock(model, pack, reference).logits[0, pack.scored]
    except Exception:  # whatever a layer of another build does with fewer tokens
        return False
    return bool((found - expected).norm() <= 1e-4 * expected.norm())


def _length_dependence(config: Any, longest: int) -> str | None:
    """Return why packing would change the rotary table, or None.

    Some tables depend on the longest sample of a forward pass, but only past a length that is too great to probe.
    """
    limit = min(table_limits(config).values(), default=longest)
    return f"its rotary table changes for samples over {limit} tokens" if longest > limit else None


def _find_logit_transform(model: Model, pack: Pack) -> LogitTransform | None:
    """Find the scale and the soft cap that follow the output layer, by making that layer return known logits."""
    linear = model.get_output_embeddings()
    if type(linear) is not nn.Linear:
        return None
    known = torch.linspace(-60, 60, linear.out_features, device=pack.tokens.device)
    known[:2] = torch.tensor([2.0**-10, 2.0**30])  # where a cap does nothing, and where it is all there is
    with intercepting(linear, known.clone().view(1, 1, -1)) as inputs:
        logits = run_stock(model, pack, None).logits.flatten()
    if [hidden.shape[:-1] for hidden in inputs] != [(1, len(pack.tokens))] or logits.shape != known.shape:
        return None
    scale = logits[0].item() * 2**10
    cap = logits[1].item()
    logit_transform = LogitTransform(scale, cap if cap < scale * 2**29 else None)
    return logit_transform if torch.allclose(logit_transform(known), logits, rtol=1e-5, atol=1e-5) else None
