"""QK-clip (Kimi K2): after each update, shrink the query and key weights of heads whose logits grew too large.

    gamma = min(1, threshold / the head's largest logit)

A head's query and key weights are each multiplied by sqrt(gamma). If its key is shared with other heads, the query
takes the whole factor.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.rounding import Rounding
from treadle.models.families.names import FUSED_QKV_PROJECTIONS, QUERY_NORMS, QUERY_PROJECTIONS
from treadle.optim.muon.blocks import MatrixBlocks
from treadle.optim.muon.plan import Box, box_offset
from treadle.optim.muon.roles import blocks_of, plain_name


@dataclass(frozen=True)
class HeadScaling:
    """How to scale one projection: its output i is multiplied by `gamma[heads[i]] ** powers[i]`."""

    projection: str
    heads: Tensor  # [outputs], the head that each output belongs to
    powers: Tensor  # [outputs]; 0 leaves an output unchanged
    columns: bool = False  # whether the weight is stored as [inputs, outputs]

    def factors(self, gamma: Tensor) -> Tensor:
        """Return the factor of each output, given each head's gamma."""
        return gamma.double()[self.heads] ** self.powers


@dataclass(frozen=True)
class ClipLayer:
    """One attention layer, and the projections that QK-clip scales in it."""

    path: str
    heads: int
    scalings: tuple[HeadScaling, ...]  # empty if the layer has QK-norm, which would undo any scaling


class QKClip:
    """QK-clip for one model. Build it while the parameters have their full shapes, as DTensors also do."""

    def __init__(self, model: nn.Module, threshold: float, not_attention: Iterable[nn.Module] = ()) -> None:
        """`not_attention` has modules that only look like it, as a recurrent layer with a query projection does."""
        self.threshold = threshold
        decoder = model.get_decoder() if hasattr(model, "get_decoder") else model  # type: ignore[operator]
        in_decoder = set(decoder.modules()) - set(not_attention)
        self.layers = [
            _layer(model, path, module)
            for path, module in model.named_modules()
            if module in in_decoder
            and any(module._modules.get(name) for name in (*QUERY_PROJECTIONS, *FUSED_QKV_PROJECTIONS))
        ]
        if not self.layers:
            raise ValueError("qk_clip: the model has no query projections of a kind that it knows")
        self.shape = len(self.layers), max(layer.heads for layer in self.layers)

    def gammas(self, max_logits: Tensor) -> Tensor:
        """Return each head's gamma, [layers, heads]. A maximum that is not finite clips nothing."""
        if tuple(max_logits.shape) != self.shape:
            raise ValueError(f"max_logits should be [layers, heads], {self.shape}, not {tuple(max_logits.shape)}")
        maxima = max_logits.detach().cpu().double().nan_to_num(0, 0, 0)
        scalable = torch.tensor([bool(layer.scalings) for layer in self.layers])[:, None]
        return torch.where(scalable & (maxima > self.threshold), self.threshold / maxima, 1)

    @torch.no_grad()
    def apply(
        self, max_logits: Tensor, shards: Mapping[str, tuple[Tensor, Box]], roundings: Mapping[str, Rounding]
    ) -> int:
        """Scale this rank's weights, and return the number of heads clipped in the whole model.

        `shards` maps a parameter's name to this rank's part of it and that part's box. `roundings` has an entry
        for each parameter in bf16.
        """
        gammas = self.gammas(max_logits)
        for name, dim, factors in self._factors(gammas):
            if name not in shards:
                continue
            # A shard may end in the middle of a head, so it takes the factors of its own outputs.
            tensor, box = shards[name]
            own = factors[box[dim].start : box[dim].stop].view(len(box[dim]), *[1] * (tensor.ndim - 1 - dim))
            if name in roundings:
                roundings[name].addcmul(tensor, box_offset(box), tensor, (own - 1).float().to(tensor.device))
            else:
                tensor.mul_(own.to(tensor))
        return int((gammas < 1).sum())

    def _factors(self, gammas: Tensor) -> Iterator[tuple[str, int, Tensor]]:
        """Yield the name of each parameter to scale, its output dimension, and the factor of each output."""
        for layer, gamma in zip(self.layers, gammas, strict=True):
            if not (gamma < 1).any():
                continue
            for scaling in layer.scalings:
                factors = scaling.factors(gamma)
                prefix = plain_name(f"{scaling.projection}.")
                yield f"{prefix}weight", int(scaling.columns), factors
                yield f"{prefix}bias", 0, factors


def _layer(model: nn.Module, path: str, attention: Any) -> ClipLayer:
    """Work out the scalings of the attention module at `path`."""
    if any(type(attention._modules.get(name)) not in (type(None), nn.Identity) for name in QUERY_NORMS):
        return ClipLayer(path, getattr(attention, "num_heads", None) or attention.config.num_attention_heads, ())
    if hasattr(attention, "kv_b_proj"):
        return _latent_layer(path, attention)

    head_size = getattr(attention, "head_dim", None) or getattr(attention, "head_size", None)
    fused = next((name for name in FUSED_QKV_PROJECTIONS if hasattr(attention, name)), None)
    if head_size and fused:
        blocks = blocks_of(model, f"{path}.{fused}.weight".lstrip("."))
        if len(blocks.sizes) == 3:
            return _fused_layer(path, attention, head_size, fused, blocks)
    elif head_size and hasattr(attention, "k_proj"):
        return _separate_layer(path, attention, head_size)
    raise ValueError(f"qk_clip: it does not know where the heads lie in {path} ({type(attention).__name__})")


def _latent_layer(path: str, attention: Any) -> ClipLayer:
    """Scale multi-head latent attention. All heads share the rotary key, so the rotary query takes the whole factor."""
    nope = attention.qk_nope_head_dim
    rope = attention.qk_rope_head_dim
    q_proj = "q_b_proj" if getattr(attention, "q_b_proj", None) else "q_proj"
    query = _scaling(path, attention, q_proj, [(nope, 0.5), (rope, 1)])
    key_value = _scaling(path, attention, "kv_b_proj", [(nope, 0.5), (attention.v_head_dim, 0)])
    return ClipLayer(path, _outputs(path, attention, q_proj) // (nope + rope), (query, key_value))


def _separate_layer(path: str, attention: Any, head_size: int) -> ClipLayer:
    """Scale separate query and key projections."""
    queries = _outputs(path, attention, "q_proj")
    key_power = _key_power(attention, queries, _outputs(path, attention, "k_proj"))
    scalings = [_scaling(path, attention, "q_proj", [(head_size, 1 - key_power)])]
    if key_power:
        scalings.append(_scaling(path, attention, "k_proj", [(head_size, key_power)]))
    return ClipLayer(path, queries // head_size, tuple(scalings))


def _fused_layer(path: str, attention: Any, head_size: int, name: str, blocks: MatrixBlocks) -> ClipLayer:
    """Scale the query and key blocks of a fused QKV projection."""
    key_power = _key_power(attention, blocks.sizes[0], blocks.sizes[1])
    outputs = torch.arange(_outputs(path, attention, name))
    query_rows, key_rows, _ = outputs.view(-1, sum(blocks.sizes)).split(list(blocks.sizes), 1)
    heads = torch.zeros_like(outputs)
    powers = torch.zeros(len(outputs), dtype=torch.float64)
    for rows, power in ((query_rows, 1 - key_power), (key_rows, key_power)):
        heads[rows.flatten()] = torch.arange(rows.numel()) // head_size
        powers[rows.flatten()] = power
    scaling = HeadScaling(f"{path}.{name}".lstrip("."), heads, powers, blocks.columns)
    return ClipLayer(path, int(heads.max()) + 1, (scaling,))


def _key_power(attention: Any, queries: int, keys: int) -> float:
    """Return the power of gamma that the keys take. It is 0 if other heads or other layers share them."""
    shared_by_layers = getattr(getattr(attention, "config", None), "num_kv_shared_layers", 0)
    return 0.5 if queries == keys and not shared_by_layers else 0.0


def _scaling(path: str, attention: Any, name: str, parts: list[tuple[int, float]]) -> HeadScaling:
    """Build the scaling of a projection in which each head has these parts, as (number of outputs, power)."""
    powers = torch.tensor([power for size, power in parts for _ in range(size)], dtype=torch.float64)
    outputs = torch.arange(_outputs(path, attention, name))
    return HeadScaling(f"{path}.{name}".lstrip("."), outputs // len(powers), powers[outputs % len(powers)])


def _outputs(path: str, attention: Any, name: str) -> int:
    """Return a projection's number of outputs. Raise ValueError if its weight cannot be scaled."""
    projection = getattr(attention, name)
    if hasattr(projection, "base_layer") or not all(p.requires_grad for p in projection.parameters()):
        raise ValueError(f"qk_clip: {path}.{name} is frozen, quantised or adapted, so its heads cannot be scaled")
    is_conv1d = hasattr(projection, "nf")  # GPT-2's layer, which stores [inputs, outputs]
    return int(projection.weight.shape[1 if is_conv1d else 0])
