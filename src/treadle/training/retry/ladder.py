"""Which setting to make leaner after a pass has run out of memory: the size of the packs, or the recomputation."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Self

from torch import nn

from treadle.data.packing.pack import Pack
from treadle.models.replacements.activation_checkpoint import MODES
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

    def at_least(self, other: "MemorySettings") -> "MemorySettings":
        """Return the leaner of the two values of each setting."""
        return MemorySettings(
            micro_tokens=min(self.micro_tokens, other.micro_tokens),
            recompute=max(self.recompute, other.recompute, key=MODES.index),
            scoring_tokens=min(self.scoring_tokens, other.scoring_tokens),
        )


@dataclass(frozen=True)
class Ladder:
    """Picks the next settings to try. Each is leaner than the last, so the attempts come to an end.

    Smaller packs come first, since they cost less time. Recomputation comes first where the packs are small already,
    and where the largest is a single row. Of the two, a setting that is `auto` changes before one that the recipe
    gives. Dropout's masks follow the packs and the tiles, so with dropout the modes that keep them come before all.
    """

    recipe: Recipe
    modes: tuple[str, ...]  # of activation checkpointing, as far as this model can run them
    dropout: bool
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
            slices=mesh.sequence.size,
            small_pack=small_pack * mesh.sequence.size,
        )

    def after_step(self, settings: MemorySettings, failed: PassRecord) -> MemorySettings | None:
        """Return the settings with which to do a step again, or None if none could help."""
        tokens = self._halved(settings.micro_tokens, failed)
        leaner_modes = [mode for mode in self.modes if MODES.index(mode) > MODES.index(settings.recompute)]
        can_recompute = bool(leaner_modes) and failed.backward  # a forward pass alone saves no activations
        if tokens and (not can_recompute or self._packs_come_first(tokens, leaner_modes[0], failed)):
            return MemorySettings(tokens, settings.recompute, min(tokens, settings.scoring_tokens))
        if can_recompute:
            return dataclasses.replace(settings, recompute=leaner_modes[0])
        return None

    def after_scoring(self, settings: MemorySettings, failed: PassRecord) -> MemorySettings | None:
        """Return the settings with which to repeat a pass outside a step, or None if its packs are single rows."""
        tokens = self._halved(settings.scoring_tokens, failed)
        return dataclasses.replace(settings, scoring_tokens=tokens) if tokens else None

    def describe(self, before: MemorySettings, after: MemorySettings) -> str:
        """Return the change in words, with what the user may not expect of it."""
        if after.recompute != before.recompute:
            text = f"recompute {after.recompute}{_as_given('train.recompute', self.recipe.train.recompute)}"
            keeps_masks = after.recompute != "tiled"
        else:
            keeps_masks = after.micro_tokens == before.micro_tokens
            tokens = (
                f"{after.scoring_tokens:,} tokens outside the steps"
                if keeps_masks
                else f"{after.micro_tokens:,} tokens"
            )
            text = f"packs of up to {tokens}{_as_given('batch.micro_tokens', self.recipe.batch.micro_tokens)}"
        return text if keeps_masks or not self.dropout else f"{text}, with which dropout draws other masks"

    def _halved(self, capacity: int, failed: PassRecord) -> int | None:
        """Return half the tokens of the largest pack that can be split, or None if none can."""
        sizes = [self._tokens(pack) for pack in failed.packs if self._has_several_rows(pack)]
        return min(capacity, max(sizes, default=0)) // 2 or None

    def _packs_come_first(self, tokens: int, mode: str, failed: PassRecord) -> bool:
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
