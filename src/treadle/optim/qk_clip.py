"""QK-clip in a run. Every rank records each head's largest attention logit in every training micro-batch."""

from contextlib import ExitStack

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels import max_logits
from treadle.kernels.attention import Attend, AttentionRule, repeat_kv
from treadle.kernels.layout import AttentionLayout
from treadle.models.attention import use_packed_attention
from treadle.models.mixers.packing import mixers_of
from treadle.models.network import run_stock
from treadle.models.probe import ModelTraits, with_random_weights
from treadle.models.sparse.modules import sparse_attention_of
from treadle.models.stock import Model
from treadle.models.weights.source_model import SourceModel
from treadle.optim.muon.clip import ClipLayer, QKClip
from treadle.optim.optimizer import Optimizer
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError


class ShardedQKClip:
    """Records the largest logits during a step, and clips this rank's shards after it.

    It is built before the model is sharded, so that all ranks number the layers and heads alike.
    """

    def __init__(
        self, model: Model, source: SourceModel, traits: ModelTraits, recipe: Recipe, mesh: Mesh, dtype: torch.dtype
    ) -> None:
        assert recipe.optimizer.qk_clip
        if traits.unpackable:
            raise InputError(f"optimizer.qk_clip: this model's attention logits cannot be read: {traits.unpackable}")
        if sparse_attention_of(model):
            raise InputError("optimizer.qk_clip: the logits of sparse attention cannot be read; remove the key")
        try:
            self.clip = QKClip(model, recipe.optimizer.qk_clip, mixers_of(model))
        except ValueError as error:
            raise InputError(f"optimizer.{error}") from None
        _check_scalings(self.clip, with_random_weights(source.skeleton(), mesh.device).eval(), mesh.device)
        max_head_size = max(call.key_size for call in traits.calls)
        self.mesh = mesh
        self.kernel = max_logits.choose_backend(recipe.kernels.max_logits, mesh.device, dtype, max_head_size)
        self.layer_index = {model.get_submodule(layer.path): index for index, layer in enumerate(self.clip.layers)}
        self.maxima = torch.full(self.clip.shape, -torch.inf, device=mesh.device)

    def describe(self) -> str:
        """Return the line that a run prints about QK-clip."""
        with_qk_norm = sum(not layer.scalings for layer in self.clip.layers)
        note = (
            f"; {with_qk_norm} of {len(self.clip.layers)} layers have QK-norm, and are only logged"
            if with_qk_norm
            else ""
        )
        return f"QK-clip at {self.clip.threshold:g}, max_logits {self.kernel}{note}"

    def watching(self, attend: Attend) -> Attend:
        """Wrap an attention back end so that it records the largest logits.

        The wrapper goes inside sequence parallelism, where a rank has all the tokens of some heads.
        """
        head_shard = self.mesh.tensor.index * self.mesh.sequence.size + self.mesh.sequence.index

        def attend_and_record(
            query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
        ) -> Tensor:
            # Only training counts. Activation checkpointing finds the same maxima a second time.
            if torch.is_grad_enabled():
                index = self.layer_index[rule.module]
                heads = query.shape[1]
                first = head_shard * heads % self.clip.layers[index].heads
                with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
                    maxima = self.maxima[index, first : first + heads]
                    torch.maximum(maxima, max_logits.BACKENDS[self.kernel](query, key, layout, rule), out=maxima)
            return attend(query, key, value, layout, rule)

        return attend_and_record

    def reset(self) -> None:
        """Forget the logits that have been recorded."""
        self.maxima.fill_(-torch.inf)

    def _reduce_maxima(self) -> Tensor:
        """Return the step's maxima over all ranks, [layers, heads], and reset them for the next step."""
        maxima = self.maxima.nan_to_num(torch.inf, torch.inf, -torch.inf)  # an all-reduce's MAX of NaN is undefined
        self.reset()
        if self.mesh.world > 1:
            dist.all_reduce(maxima, dist.ReduceOp.MAX)
        return maxima.cpu()

    def apply(self, optimizer: Optimizer, updated: bool) -> dict[str, float]:
        """Clip the weights if the optimizer has `updated` them, and return the step's metrics."""
        maxima = self._reduce_maxima()
        clipped = 0
        if updated:
            shards = {shard.name: (shard.local, shard.box) for shard in optimizer.shards}
            clipped = self.clip.apply(maxima, shards, optimizer.roundings(f"qk_clip {optimizer.updates}"))
        mean = maxima[maxima > -torch.inf].mean().item()
        return {"qk/max_logit": maxima.max().item(), "qk/mean_max_logit": mean, "qk/clipped_heads": clipped}


@torch.no_grad()
def _check_scalings(clip: QKClip, model: Model, device: torch.device) -> None:
    """Check on random weights that the scalings shrink each head's logits by its factor.

    The scalings are derived from the names of modules, so an unknown architecture could break them silently.
    """
    use_packed_attention(model)
    pack = Pack.of([[Sample.from_labels(np.arange(3, 9), np.ones(6))]]).to(device)

    def logits() -> dict[nn.Module, Tensor]:
        """Return every layer's attention logits, [heads, queries, keys]."""
        by_module = {}

        def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
            by_module[rule.module] = torch.einsum("qhd,khd->hqk", query, repeat_kv(key, query.shape[1]))
            return repeat_kv(value, query.shape[1])  # so that later layers' inputs do not depend on the logits

        run_stock(model, pack, attend)
        return by_module

    before = logits()
    gammas = torch.linspace(0.2, 0.9, clip.shape[0] * clip.shape[1]).view(clip.shape)
    with ExitStack() as hooks:
        for layer, gamma in zip(clip.layers, gammas, strict=True):
            for scaling in layer.scalings:
                factors = scaling.factors(gamma).float().to(device)
                projection = model.get_submodule(scaling.projection)
                hooks.enter_context(projection.register_forward_hook(lambda _, x, y, factors=factors: y * factors))
        after = logits()
    known = {model.get_submodule(layer.path): (layer, gamma) for layer, gamma in zip(clip.layers, gammas, strict=True)}

    def scales_as_expected(module: nn.Module, layer: ClipLayer, gamma: Tensor) -> bool:
        if layer.heads != len(after[module]):
            return False
        expected = before[module] * gamma[: layer.heads, None, None].to(device)
        return not layer.scalings or bool((after[module] - expected).norm() <= 1e-3 * expected.norm())

    for module in after:
        if module not in known or not scales_as_expected(module, *known[module]):
            raise InputError(f"optimizer.qk_clip: it does not know how to scale the heads of {type(module).__name__}")
