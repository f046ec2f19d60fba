"""What the other layers ask of an objective. What it declares without torch is in `recipe/objectives/`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from safetensors.torch import save_file
from torch import Tensor, nn

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.packing.pack import Pack
from treadle.data.rows import Row
from treadle.data.sample import Sample
from treadle.data.sample_transform import SampleTransform
from treadle.kernels.head import Head
from treadle.objectives.metrics import Measure
from treadle.runtime.errors import InputError

HEAD_FILE = "head/model.safetensors"  # in a folder of its own, since some servers load every weight file at the top


class Scorer(Protocol):
    """Runs the policy or the frozen reference without gradients. All ranks must call it alike."""

    @property
    def samples_in_row(self) -> int:
        """How many samples make a row."""

    def visit(self, packs: Sequence[Pack], visit: Callable[[Pack, Head], None], *, reference: bool) -> None:
        """Run this rank's packs forward, and call `visit` with each pack and its head."""

    def log_probs(self, samples: Sequence[Sample], *, reference: bool) -> list[float]:
        """Return each sample's summed log-probability, on every rank."""

    def per_sample(
        self,
        samples: Sequence[Sample],
        packs: Sequence[Pack],
        measure: Callable[[Pack, Head], Tensor],
        width: int,
        *,
        reference: bool,
    ) -> Tensor:
        """Return [samples, width] on every rank: what `measure` gives for the samples of each rank's packs, or 0."""


@dataclass(frozen=True)
class Needs:
    """What an objective needs of the model and of the step."""

    reference: bool = False  # the frozen model that `objective.reference` names
    cached: bool = False  # the reference is used only by `Objective.cache`, and is then freed
    dropout: bool = True
    balance: bool = True  # an MoE model's balance loss, unless the recipe says otherwise
    blocks: bool = False  # attention by blocks, both ways
    every_gradient: bool = False  # a trained weight that gets no gradient is an error
    family: int = 1  # how many samples have the same prompt
    shares: bool = True  # a prefix that samples share is computed once


class Objective(ABC):
    """A loss, as a sum of named terms. Each is summed over all packs and ranks and divided once, so no split shows.

    A subclass defines `divisors` and `terms`. The other methods are hooks, whose defaults suit supervised tuning.
    """

    needs = Needs()
    _frozen: Mapping[tuple[Sample, ...], Head] = MappingProxyType({})

    def __str__(self) -> str:
        return type(self).__name__.lower()

    # The loss.

    @abstractmethod
    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Return each term's divisor, counted over all the samples of the step."""

    @abstractmethod
    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        """Return each term's sum over one pack. A `Measure` is a metric, and no part of the loss."""

    def prepare(self, samples: Sequence[Sample], packs: Sequence[Pack], scorer: Scorer) -> None:
        """Run the reference on the step's packs, if there is one. Every rank calls it before the first `terms`."""
        previous = next(iter(self._frozen.values()), None)  # its copy of the output weight serves again
        self._frozen = {}

        def keep(pack: Pack, head: Head) -> None:
            nonlocal previous
            previous = head.detached(previous)
            self._frozen = {**self._frozen, pack.samples: previous}

        if self.needs.reference:
            scorer.visit(packs, keep, reference=True)

    def discard(self) -> None:
        """Drop what `prepare` and `terms` have kept of an attempt that failed. The next may have other packs."""
        self._frozen = {}

    def reference(self, pack: Pack) -> Head:
        """Return the frozen model's head for this pack. Only its hidden states have been kept, and not its logits."""
        return self._frozen[pack.samples]

    def cache(self, steps: Iterable[Sequence[Sample]], scorer: Scorer) -> None:  # noqa: B027
        """Score the samples of all steps and evaluations with the reference. Called if `needs.cached`.

        It is called once, and again from the first step if memory runs out.
        """

    def adds_nothing(self, sample: Sample) -> bool:
        """Return whether a sample only counts in the divisors, and so needs no forward pass."""
        return False

    # Its data.

    def read_row(self, row: Row) -> tuple[Row, Mapping[str, float]]:
        """Turn a raw row into one of a supported format, and the numbers that its samples have in `pack.values`."""
        return row, {}

    def adapt_encoder(self, encoder: Encoder) -> Encoder:
        """Return the encoder with any tokens that the objective adds, and with its length limit."""
        return encoder

    def sample_transform(self, encoder: Encoder, seed: int) -> SampleTransform | None:
        """Return what changes each sample before it is packed, or None if samples are trained as they were read."""
        return None

    # Its model.

    def check_model(self, name: str, folder: Path) -> None:
        """Refuse a source model that the objective cannot go on from."""
        if hub.read_diffusion(folder) is not None:
            raise InputError(f"objective.name: {name} is a diffusion model, so it needs diffusion")

    def build_head(self, hidden_size: int) -> nn.Module | None:
        """Return a module to train on the hidden state at each target. `terms` finds its result in `head.outputs`."""
        return None

    # Its exports.

    def export_files(self, encoder: Encoder) -> dict[str, dict[str, Any]]:
        """Return the JSON files, by name, that every export needs beside the tokenizer's."""
        return {}

    @classmethod
    def export_head(cls, weights: dict[str, Tensor], out: Path) -> None:
        """Add the `state_dict` of the module from `build_head` to an export, whose other files are in `out` already."""
        file = out / HEAD_FILE
        file.parent.mkdir()
        save_file(weights, file)
