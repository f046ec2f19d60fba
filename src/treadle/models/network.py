"""A stock model, run on a pack up to the head."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data.media.loader import MediaLoader
from treadle.data.packing.pack import Pack
from treadle.kernels.attention import Attend
from treadle.kernels.chunked_head import ChunkedHead
from treadle.kernels.gather import gather_rows
from treadle.kernels.head import Head, LogitTransform, ReferenceHead
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.sparse_attention import with_sparse
from treadle.models.attention import attending, use_packed_attention
from treadle.models.embedding import sum_embedding_gradients_in_fp32
from treadle.models.linears import linear_backend_of
from treadle.models.mixers.packing import mixing, pack_mixers
from treadle.models.moe import Routing
from treadle.models.objective_head import with_outputs
from treadle.models.patching import intercepting
from treadle.models.rope_scaling import padded_rows, use_table_of_each_sample
from treadle.models.routes.choice import RouteLayout
from treadle.models.routes.replay import RoutingReplay
from treadle.models.stock import Model
from treadle.models.tiling.tiler import Tiler
from treadle.models.towers import Towers
from treadle.models.vocabulary_lora import head_operands

# Returns a pack's share of the step's loss. A pipeline stage before the last has no head.
Score = Callable[[Pack, Head | None], Tensor]


def run_stock(model: Model, pack: Pack, attend: Attend | None) -> Any:
    """Run the model's own forward pass. Without `attend` it uses its own attention, on one sample in each row."""
    if attend is None:
        with padded_rows(pack.layout.lengths[::2]):  # in a batch, each sample is followed by its padding
            return model(input_ids=pack.tokens.view(pack.rows, -1), use_cache=False)
    return run_flat(model, pack.tokens, pack.positions, pack.layout, attend, pack.scored_unique)


def run_flat(
    model: Model,
    tokens: Tensor,
    positions: Tensor,
    layout: AttentionLayout,
    attend: Attend,
    wanted: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Run the model on unpadded tokens, [tokens]. `wanted` has the indices of the only outputs that are used."""
    with attending(layout, attend, positions, wanted), mixing(layout):
        # Given a padding mask, transformers does not search the positions for boundaries, which waits for the device.
        no_padding = torch.ones_like(tokens, dtype=torch.bool)[None]
        return model(
            input_ids=tokens[None], position_ids=positions[None], attention_mask=no_padding, use_cache=False, **kwargs
        )


def logits_at(
    model: Model, tokens: Tensor, positions: Tensor, layout: AttentionLayout, attend: Attend, indices: Tensor
) -> Tensor:
    """Return the logits at these token indices, without computing the others if the model allows."""
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        return run_flat(model, tokens, positions, layout, attend, logits_to_keep=indices).logits[0]
    return run_flat(model, tokens, positions, layout, attend).logits[0, indices]


class Network(nn.Module):
    """A model that takes packs and returns their loss. It is FSDP's root module.

    The loss is computed inside `forward`, because only there does FSDP hold the head's weight whole.
    """

    def __init__(
        self,
        model: Model,
        tiler: Tiler,
        attend: Attend | None,
        make_head: Callable[..., ChunkedHead],
        logit_transform: LogitTransform | None,
        device: torch.device,
        dtype: torch.dtype,
        loader: MediaLoader | None = None,
        objective_head: nn.Module | None = None,
        routes: RouteLayout | None = None,
    ) -> None:
        super().__init__()
        self.towers = Towers(model, loader, cache=True)
        self.model = model
        self.objective_head = objective_head  # beside the model, so that no replacement or export takes it for a layer
        self.routing = Routing(model, device)
        self.replay = RoutingReplay(model, routes, self.routing) if routes else None
        self.tiler = tiler
        self.attend = None if attend is None else tiler.by_heads(with_sparse(attend))
        self.make_head = make_head  # the head's back end, which takes the arguments of `ChunkedHead`
        self.logit_transform = logit_transform
        self.dtype = dtype
        # Activations from the previous pipeline stage, and for the next.
        self.incoming: Tensor | None = None
        self.outgoing: Tensor | None = None
        self.has_head = True
        sum_embedding_gradients_in_fp32(model)
        if attend is None:
            use_table_of_each_sample(model)
        else:
            use_packed_attention(model)
            pack_mixers(model)

    def forward(self, pack: Pack, score: Score, incoming: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the pack's share of the loss, and the activations for the next stage if there is one."""
        self.incoming = incoming
        self.follow_routes(pack)
        with (
            torch.autocast(pack.tokens.device.type, self.dtype, enabled=self.dtype != torch.float32),
            self.towers.feeding(pack.media, pack.positions, pack.offset),
        ):
            head = self._head(pack)
        outgoing = self.outgoing
        self.incoming = None
        self.outgoing = None
        return score(pack, head), outgoing

    def follow_routes(self, pack: Pack | None) -> None:
        """Replay this pack's routes from now on. If another pack has run since, call it before the backward pass."""
        if self.replay:
            self.replay.pack = pack

    def _head(self, pack: Pack) -> Head | None:
        """Run the model, and return its head for the pack's targets, or None on a pipeline stage before the last."""
        linear = self.model.get_output_embeddings()
        head: Head
        if self.has_head and self.logit_transform is None:
            inputs: list[Tensor] = []
            with linear.register_forward_pre_hook(lambda module, arguments: inputs.extend(arguments)):
                logits = run_stock(self.model, pack, self.attend).logits
            head = ReferenceHead(gather_rows(logits.flatten(0, 1), pack.scored), pack.targets)
            if self.objective_head is None:
                return head
            return with_outputs(head, self.objective_head, self._at_targets(inputs[0], pack))

        with intercepting(linear, pack.weights.new_zeros(1, 1, linear.out_features)) as inputs:
            run_stock(self.model, pack, self.attend)
        if not self.has_head or self.logit_transform is None:
            return None
        hidden = self._at_targets(inputs[0], pack)
        rows, weight = head_operands(linear, hidden)
        head = self.make_head(rows, pack.targets, weight, linear.bias, self.logit_transform, linear_backend_of(linear))
        return head if self.objective_head is None else with_outputs(head, self.objective_head, hidden)

    def _at_targets(self, hidden: Tensor, pack: Pack) -> Tensor:
        rows = hidden.flatten(0, 1)
        if len(pack.scored_unique) == len(pack.scored):  # no gradients add up, so they need no fp32 copy
            return rows.index_select(0, pack.scored).to(self.dtype)
        return gather_rows(rows, pack.scored).to(self.dtype)
