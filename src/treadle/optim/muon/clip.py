"""QK-clip (Kimi K2): after an update, shrink the queries and keys of each head whose logits passed a threshold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.optim.muon.plan import Box
from treadle.optim.muon.roles import blocks_of, plain_name

FUSED = ("qkv_proj", "query_key_value", "c_attn")
NORMS = ("q_norm", "q_layernorm", "query_layernorm", "qk_norm")


@dataclass(frozen=True)
class Scaling:
    """Output i of a projection is multiplied by its head's factor, to a power."""

    projection: str
    heads: Tensor  # [outputs]
    powers: Tensor  # [outputs]; 0 leaves it alone
    columns: bool = False  # its weight is stored as [inputs, outputs]

    def factors(self, gamma: Tensor) -> Tensor:
        return gamma.double()[self.heads] ** self.powers


@dataclass(frozen=True)
class Layer:
    path: str
    heads: int
    scalings: tuple[Scaling, ...]  # none if it normalises its queries, which would undo any scale


class QKClip:
    """Made from the model while its shapes are whole, or are those of DTensors."""

    def __init__(self, model: nn.Module, threshold: float) -> None:
        self.threshold = threshold
        decoder = set(getattr(model, "get_decoder", lambda: model)().modules())
        self.layers = [
            _layer(model, path, module)
            for path, module in model.named_modules()
            if module in decoder and any(module._modules.get(name) for name in ("q_proj", "q_b_proj", *FUSED))
        ]
        if not self.layers:
            raise ValueError("qk_clip: the model has no query projections of a kind that it knows")
        self.shape = len(self.layers), max(layer.heads for layer in self.layers)

    def gammas(self, max_logits: Tensor) -> Tensor:
        """[layers, heads]. A maximum that is not finite clips nothing."""
        if tuple(max_logits.shape) != self.shape:
            raise ValueError(f"max_logits should be [layers, heads], {self.shape}, not {tuple(max_logits.shape)}")
        peaks = max_logits.detach().cpu().double().nan_to_num(0, 0, 0)
        scalable = torch.tensor([bool(layer.scalings) for layer in self.layers])[:, None]
        return torch.where(scalable & (peaks > self.threshold), self.threshold / peaks, 1)

    @torch.no_grad()
    def apply(self, max_logits: Tensor, pieces: Mapping[str, tuple[Tensor, Box]]) -> int:
        """`pieces` are this rank's, by parameter name. Returns the number of heads clipped in the whole model."""
        gammas = self.gammas(max_logits)
        for name, dim, factors in self._factors(gammas):
            if name in pieces:  # a shard may end in the middle of a head
                tensor, box = pieces[name]
                tensor.movedim(dim, -1).mul_(factors[box[dim].start : box[dim].stop].to(tensor))
        return int((gammas < 1).sum())

    def _factors(self, gammas: Tensor) -> Iterator[tuple[str, int, Tensor]]:
        for layer, gamma in zip(self.layers, gammas, strict=True):
            for scaling in layer.scalings if (gamma < 1).any() else ():
                factors, name = scaling.factors(gamma), plain_name(f"{scaling.projection}.")
                yield f"{name}weight", int(scaling.columns), factors
                yield f"{name}bias", 0, factors


def _layer(model: nn.Module, path: str, attention: Any) -> Layer:
    def outputs(name: str) -> int:
        projection = getattr(attention, name)
        if hasattr(projection, "base_layer") or not all(p.requires_grad for p in projection.parameters()):
            raise ValueError(f"qk_clip: {path}.{name} is frozen, quantised or adapted, so its heads cannot be scaled")
        return int(projection.weight.shape[hasattr(projection, "nf")])

    def scaling(name: str, *parts: tuple[int, float]) -> Scaling:
        """Each head has these (outputs, power) in turn."""
        powers = torch.tensor([power for size, power in parts for _ in range(size)], dtype=torch.float64)
        places = torch.arange(outputs(name))
        return Scaling(f"{path}.{name}".lstrip("."), places // len(powers), powers[places % len(powers)])

    config = getattr(attention, "config", None)
    if any(type(attention._modules.get(name)) not in (type(None), nn.Identity) for name in NORMS):
        return Layer(path, getattr(attention, "num_heads", None) or attention.config.num_attention_heads, ())
    if hasattr(attention, "kv_b_proj"):  # latent attention: the rotary key is shared by all heads
        nope = attention.qk_nope_head_dim
        rope = attention.qk_rope_head_dim
        value = attention.v_head_dim
        query = "q_b_proj" if getattr(attention, "q_b_proj", None) else "q_proj"
        scalings = scaling(query, (nope, 0.5), (rope, 1)), scaling("kv_b_proj", (nope, 0.5), (value, 0))
        return Layer(path, outputs(query) // (nope + rope), scalings)

    size = getattr(attention, "head_dim", None) or getattr(attention, "head_size", None)
    fused = next((name for name in FUSED if hasattr(attention, name)), None)
    blocks = blocks_of(model, f"{path}.{fused}.weight".lstrip(".")) if fused else None
    if not size or not (hasattr(attention, "k_proj") if blocks is None else len(blocks.sizes) == 3):
        raise ValueError(f"qk_clip: it does not know where the heads lie in {path} ({type(attention).__name__})")
    queries, keys = (outputs("q_proj"), outputs("k_proj")) if blocks is None else blocks.sizes[:2]
    # A key that other heads or layers use stays as it is, and the query takes the whole factor.
    share = 0.5 if queries == keys and not getattr(config, "num_kv_shared_layers", 0) else 0.0
    if blocks is None or fused is None:
        both = scaling("q_proj", (size, 1 - share)), scaling("k_proj", (size, share))
        return Layer(path, queries // size, both[: 2 if share else 1])
    places = torch.arange(outputs(fused))
    heads = torch.zeros_like(places)
    powers = torch.zeros(len(places), dtype=torch.float64)
    for rows, power in zip(places.view(-1, sum(blocks.sizes)).split(list(blocks.sizes), 1), (1 - share, share)):  # noqa: B905
        heads[rows.flatten()] = torch.arange(rows.numel()) // size
        powers[rows.flatten()] = power
    return Layer(path, int(heads.max()) + 1, (Scaling(f"{path}.{fused}".lstrip("."), heads, powers, blocks.columns),))
