"""QK-clip in a run: the largest attention logit of each head is noted in every training pack, on every rank."""

from collections.abc import Sequence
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
from treadle.models.attention import use_packed
from treadle.models.network import run_stock
from treadle.models.probe import ModelTraits, with_random_weights
from treadle.models.stock import Model
from treadle.models.weights.source_model import SourceModel
from treadle.optim.muon.clip import Layer, QKClip
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError


class ShardedQKClip:
    """Made before the model is split, so that every rank numbers the layers and heads alike."""

    def __init__(
        self, model: Model, source: SourceModel, traits: ModelTraits, recipe: Recipe, mesh: Mesh, dtype: torch.dtype
    ) -> None:
        assert recipe.optimizer.qk_clip
        if traits.unpackable:
            raise InputError(f"optimizer.qk_clip: this model's attention logits are out of reach: {traits.unpackable}")
        try:
            self.clip = QKClip(model, recipe.optimizer.qk_clip)
        except ValueError as error:
            raise InputError(f"optimizer.{error}") from None
        _try_out(self.clip, with_random_weights(source.skeleton(), mesh.device).eval(), mesh.device)
        widest = max(call.key_size for call in traits.calls)
        self.mesh = mesh
        self.kernel = max_logits.choose_backend(recipe.kernels.max_logits, mesh.device, dtype, widest)
        self.numbers = {model.get_submodule(layer.path): index for index, layer in enumerate(self.clip.layers)}
        self.peaks = torch.full(self.clip.shape, -torch.inf, device=mesh.device)

    def describe(self) -> str:
        normed = sum(not layer.scalings for layer in self.clip.layers)
        logged = f"; {normed} of {len(self.clip.layers)} layers have QK-norm, and are only logged" if normed else ""
        return f"QK-clip at {self.clip.threshold:g}, max_logits {self.kernel}{logged}"

    def watching(self, attend: Attend) -> Attend:
        """It goes inside sequence parallelism, where a rank has all the tokens of some heads."""
        part = self.mesh.tensor.index * self.mesh.sequence.size + self.mesh.sequence.index

        def watched(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
            if torch.is_grad_enabled():  # only training counts; a recomputed layer finds the same again
                number = self.numbers[rule.module]
                heads = query.shape[1]
                first = part * heads % self.clip.layers[number].heads
                with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
                    peaks = self.peaks[number, first : first + heads]
                    torch.maximum(peaks, max_logits.ENTRIES[self.kernel](query, key, layout, rule), out=peaks)
            return attend(query, key, value, layout, rule)

        return watched

    def _collect(self) -> Tensor:
        """The step's maxima over all ranks, [layers, heads]. The next step starts afresh."""
        peaks = self.peaks.nan_to_num(torch.inf, torch.inf, -torch.inf)  # what MAX makes of NaN is not defined
        self.peaks.fill_(-torch.inf)
        if self.mesh.world > 1:
            dist.all_reduce(peaks, dist.ReduceOp.MAX)
        return peaks.cpu()

    def apply(self, shards: Sequence[Shard], updated: bool) -> dict[str, float]:
        peaks = self._collect()
        clipped = self.clip.apply(peaks, {shard.name: (shard.local, shard.box) for shard in shards}) if updated else 0
        mean = peaks[peaks > -torch.inf].mean().item()
        return {"qk/max_logit": peaks.max().item(), "qk/mean_max_logit": mean, "qk/clipped_heads": clipped}


@torch.no_grad()
def _try_out(clip: QKClip, model: Model, device: torch.device) -> None:
    """The rules go by names. See on random weights that each head's logits do shrink by its factor."""
    use_packed(model)
    pack = Pack.of([[Sample.from_labels(np.arange(3, 9), np.ones(6))]]).to(device)

    def logits() -> dict[nn.Module, Tensor]:
        found = {}

        def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
            found[rule.module] = torch.einsum("qhd,khd->hqk", query, repeat_kv(key, query.shape[1]))
            return repeat_kv(value, query.shape[1])  # so that later layers' inputs do not depend on the logits

        run_stock(model, pack, attend)
        return found

    before = logits()
    gammas = torch.linspace(0.2, 0.9, clip.shape[0] * clip.shape[1]).view(clip.shape)
    with ExitStack() as hooks:
        for layer, gamma in zip(clip.layers, gammas, strict=True):
            for scaling in layer.scalings:
                factors = scaling.factors(gamma).float().to(device)
                projection = model.get_submodule(scaling.projection)
                hooks.enter_context(projection.register_forward_hook(lambda _, x, y, by=factors: y * by))
        after = logits()
    known = {model.get_submodule(layer.path): (layer, gamma) for layer, gamma in zip(clip.layers, gammas, strict=True)}

    def follows(module: nn.Module, layer: Layer, gamma: Tensor) -> bool:
        if layer.heads != len(after[module]):
            return False
        expected = before[module] * gamma[: layer.heads, None, None].to(device)
        return not layer.scalings or bool((after[module] - expected).norm() <= 1e-3 * expected.norm())

    for module in after:
        if module not in known or not follows(module, *known[module]):
            raise InputError(f"optimizer.qk_clip: it does not know how to scale the heads of {type(module).__name__}")
