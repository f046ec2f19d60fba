"""Which settings to make leaner after a pass has run out of memory: the packs, the recomputation and FSDP's policy."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Self

from torch import nn

from treadle.data.packing.pack import Pack
from treadle.models.replacements.activation_checkpoint import MODES
from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.model import ParallelModel, PassRecord
from treadle.recipe.settings import Recipe

# The tokens of a pack on one rank, below which halving it again costs more time than recomputation does.
SMALL_PACK_ON_CPU = 64
SMALL_PACK_ON_ACCELERATOR = 1024
# The names under which transformers' modules keep a rate of random noise, if it is not in an `nn.Dropout`.
NOISE_RATE = re.compile(r"dropout|layerdrop|drop_prob|jitter_noise")


@dataclass(frozen=True)
class MemorySettings:
    """The settings that can change between two steps, and that trade speed for memory."""

    micro_tokens: int
    recompute: str
    scoring_tokens: int  # `micro_tokens` for the passes outside a step, so that they never slow the training down
    reshard: bool  # this and the next are the fields of `FsdpPolicy`
    reduce_each_pack: bool

    @property
    def fsdp_policy(self) -> FsdpPolicy:
        return FsdpPolicy(self.reshard, self.reduce_each_pack)

    def at_least(self, other: "MemorySettings") -> "MemorySettings":
        """Return the leaner of the two values of each setting."""
        return MemorySettings(
            micro_tokens=min(self.micro_tokens, other.micro_tokens),
            recompute=max(self.recompute, other.recompute, key=MODES.index),
            scoring_tokens=min(self.scoring_tokens, other.scoring_tokens),
            reshard=self.reshard or other.reshard,
            reduce_each_pack=self.reduce_each_pack or other.reduce_each_pack,
        )


@dataclass(frozen=True)
class Ladder:
    """Picks the next settings to try. Each is leaner than the last, so the attempts come to an end.

    Smaller packs come first, since they cost less time. Recomputation comes first where the packs are small already,
    and where the largest is a single row. Of the two, a setting that is `auto` changes before one that the recipe
    gives. Dropout's masks follow the packs and the tiles, so with dropout the modes that keep them come before all.

    Under FSDP, each failure also turns on one of its savings that the recipe leaves to `auto`.
    """

    recipe: Recipe
    modes: tuple[str, ...]  # of activation checkpointing, as far as this model can run them
    dropout: bool
    uses_fsdp: bool
    slices: int  # of each pack, under sequence parallelism
    small_pack: int  # tokens

    @classmethod
    def of(cls, recipe: Recipe, model: ParallelModel, selective: bool, uses_dropout: bool) -> Self:
        """`selective` is whether the model can run that mode, and `uses_dropout` whether the objective allows it."""
        mesh = model.mesh
        small_pack = SMALL_PACK_ON_CPU if mesh.device.type == "cpu" else SMALL_PACK_ON_ACCELERATOR
        has_dropout = any(mesh.gather(_has_dropout(model.network)))  # a pipeline stage has only its own layers
        return cls(
            recipe=recipe,
            modes=tuple(mode for mode in MODES if selective or mode != "selective"),
            dropout=uses_dropout and has_dropout,
            uses_fsdp=bool(model.sharding.units),
            slices=mesh.sequence.size,
            small_pack=small_pack * mesh.sequence.size,
        )

    def after_step(self, settings: MemorySettings, failed: PassRecord) -> MemorySettings | None:
        """Return the settings with which to do a step again, or None if none could help."""
        leaner = self._with_fewer_activations(settings, failed)
        leaner = self._with_leaner_fsdp(leaner)
        return None if leaner == settings else leaner

    def after_scoring(self, settings: MemorySettings, failed: PassRecord) -> MemorySettings | None:
        """Return the settings with which to repeat a pass outside a step, or None if its packs are single rows."""
        tokens = self._halved(settings.scoring_tokens, failed)
        return dataclasses.replace(settings, scoring_tokens=tokens) if tokens else None

    def describe(self, before: MemorySettings, after: MemorySettings) -> str:
        """Return the changes in words, with what the user may not expect of them."""
        given_tokens = _as_given("batch.micro_tokens", self.recipe.batch.micro_tokens)
        changes = []
        keeps_masks = True
        if after.recompute != before.recompute:
            changes.append(f"recompute {after.recompute}{_as_given('train.recompute', self.recipe.train.recompute)}")
            keeps_masks = after.recompute != "tiled"
        elif after.micro_tokens != before.micro_tokens:
            changes.append(f"packs of up to {after.micro_tokens:,} tokens{given_tokens}")
            keeps_masks = False
        elif after.scoring_tokens != before.scoring_tokens:
            changes.append(f"packs of up to {after.scoring_tokens:,} tokens outside the steps{given_tokens}")
        if after.reduce_each_pack != before.reduce_each_pack:
            changes.append("reduce_every pack")
        if after.reshard != before.reshard:
            changes.append("reshard_after_forward true")
        text = " and ".join(changes)
        return text if keeps_masks or not self.dropout else f"{text}, with which dropout draws other masks"

    def _with_fewer_activations(self, settings: MemorySettings, failed: PassRecord) -> MemorySettings:
        """Return the settings with smaller packs or more recomputation, or as they are if neither could help."""
        tokens = self._halved(settings.micro_tokens, failed)
        leaner_modes = [mode for mode in self.modes if MODES.index(mode) > MODES.index(settings.recompute)]
        can_recompute = bool(leaner_modes) and failed.backward  # a forward pass alone saves no activations
        if tokens and (not can_recompute or self._packs_come_first(tokens, leaner_modes[0], failed)):
            return dataclasses.replace(
                settings, micro_tokens=tokens, scoring_tokens=min(tokens, settings.scoring_tokens)
            )
        if can_recompute:
            return dataclasses.replace(settings, recompute=leaner_modes[0])
        return settings

    def _with_leaner_fsdp(self, settings: MemorySettings) -> MemorySettings:
        """Return the settings with FSDP's next saving turned on, if one is left.

        Reducing after each pack must come first. Without it, a rank that goes from one pack to two starts to keep the
        whole model's unsharded gradients between them, which can be far more than the smaller packs save.
        """
        parallel = self.recipe.parallel
        if self.uses_fsdp and not settings.reduce_each_pack and parallel.reduce_every == "auto":
            return dataclasses.replace(settings, reduce_each_pack=True)
        if self.uses_fsdp and not settings.reshard and parallel.reshard_after_forward == "auto":
            return dataclasses.replace(settings, reshard=True)
        return settings

    def _halved(self, capacity: int, failed: PassRecord) -> int | None:
        """Return half the tokens of the largest pack that can be split, or None if none can."""
        sizes = [self._tokens(pack) for pack in failed.packs if self._has_several_rows(pack)]
        return min(capacity, max(sizes, default=0)) // 2 or None

    def _packs_come_first(self, tokens: int, mode: str, failed: PassRecord) -> bool:
        """Return whether to try packs of `tokens` before the recomputation `mode`."""
        if self.dropout and mode != "tiled":
            return False
        if not self._has_several_rows(max(failed.packs, key=self._tokens)):
            return False
        tokens_given = self.recipe.batch.micro_tokens != "auto"
        mode_given = self.recipe.train.recompute != "auto"
        if tokens_given != mode_given:
            return mode_given
        return tokens >= self.small_pack

    def _tokens(self, pack: Pack) -> int:
        return len(pack.tokens) * self.slices

    def _has_several_rows(self, pack: Pack) -> bool:
        return len(pack.samples) > self.recipe.objective.samples_in_row


def _as_given(key: str, value: object) -> str:
    return "" if value == "auto" else f" (the recipe has {key}: {value})"


def _has_dropout(network: nn.Module) -> bool:
    """Return whether any module draws random numbers in training."""
    for module in network.modules():
        rates = [value for name, value in vars(module).items() if NOISE_RATE.search(name)]
        if isinstance(module, nn.Dropout):
            rates.append(module.p)
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False
