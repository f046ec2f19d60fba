"""Whether an architecture decodes rightly in slots, found by running it on random weights, as `probe` does."""

import enum
import functools
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from treadle.kernels.attention import reference
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.sparse_attention import with_sparse
from treadle.models.attention import use_packed_attention
from treadle.models.mixers.finding import MixerTraits
from treadle.models.mixers.packing import mark_mixers, mixers_of, pack_mixers
from treadle.models.network import run_flat
from treadle.models.probe import with_random_weights
from treadle.models.sparse.modules import shrink_budgets
from treadle.models.stock import ConfigKey, Model, replace_parameters, skeleton
from treadle.models.tiling.token_wise import Role, roles_of
from treadle.models.towers import Towers
from treadle.runtime.errors import first_line
from treadle.sampling.engine.cache.budget import cache_size
from treadle.sampling.engine.cache.context import Context
from treadle.sampling.engine.cache.paged_cache import PagedCache
from treadle.sampling.engine.decoder import Chunk
from treadle.sampling.engine.decoders.paged_decoder import PagedDecoder
from treadle.sampling.engine.layers.stateful import stateful_modules

VOCABULARY = 64  # of the model that is run. A real one's embedding would take gigabytes
SEQUENCES = ([3, 14, 15, 9, 26, 5, 35, 8], [27, 18, 28, 1, 45, 23, 53, 60, 2, 11, 7])
STEPS = 2  # the tokens of each sequence that are decoded after its prompt
LATER_TURN = 3  # the tokens after those


class SlotSupport(enum.Enum):
    NONE = enum.auto()
    WITHOUT_PREFIXES = enum.auto()  # Mamba-1's scan, for one, cannot start from a state
    FULL = enum.auto()


@dataclass(frozen=True)
class _Architecture:
    """The key of a cached result. The mixers follow from the config."""

    key: ConfigKey
    mixers: dict[Role, MixerTraits] = field(compare=False)


def slot_support(model: Model) -> SlotSupport:
    """Return how much of `PagedDecoder` gives the logits of a whole forward pass. Warn if it is none."""
    roles = roles_of(model)
    mixers = {roles[module]: mixer.traits for module, mixer in mixers_of(model).items()}
    return _slot_support(_Architecture(ConfigKey.of(model.config, model.is_remote_code()), mixers), model.device)


@functools.cache
def _slot_support(architecture: _Architecture, device: torch.device) -> SlotSupport:
    support = SlotSupport.NONE
    reason = "a step's logits differ from those of a whole forward pass"
    try:
        expected = _whole_passes(_small_model(architecture, device))
        trial = _Trial(_small_model(architecture, device), expected)
        if trial.steps_agree():
            support = SlotSupport.WITHOUT_PREFIXES
            if trial.later_turn_agrees():
                support = SlotSupport.FULL
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a module does with a cache or a batch that it does not expect
        reason = f"it fails on a batch of slots ({first_line(error)})"
    if support is SlotSupport.NONE:
        warnings.warn(f"The sampler decodes one completion at a time, which is slow, because {reason}", stacklevel=2)
    return support


def _small_model(architecture: _Architecture, device: torch.device) -> Model:
    """Build the architecture with few tokens and random weights, and with recurrences that forget slowly."""
    model = skeleton(architecture.key.config, architecture.key.trust_remote_code)
    mark_mixers(model, architecture.mixers)
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    replace_parameters(model, {weight: weight.detach()[:VOCABULARY] for weight in nn.ModuleList(tables).parameters()})
    model.get_input_embeddings().padding_idx = None
    with_random_weights(model, device)
    shrink_budgets(model)
    decays = [weight for name, weight in model.named_parameters() if name.endswith("A_log")]
    replace_parameters(model, {weight: torch.full_like(weight, -2.0) for weight in decays})
    return model.eval()


class _Trial:
    """Two sequences of different lengths, each a prompt, some steps and a later turn."""

    def __init__(self, model: Model, expected: list[Tensor]) -> None:
        self.expected = expected
        length = max(map(len, SEQUENCES))
        self.decoder = PagedDecoder(Towers(model, None), reference, stateful_modules(model), torch.float32)
        self.cache = PagedCache(cache_size(self.decoder.needs(length), len(SEQUENCES), length, length, None))
        self.decoder.open(self.cache.size)
        self.decoder.graphs = None
        self.contexts = [Context(tokens, (), length) for tokens in SEQUENCES]
        for context in self.contexts:
            self.cache.start(context, self.cache.match(context, 0))

    def steps_agree(self) -> bool:
        agreements = [self._read_agrees(unread=STEPS + LATER_TURN)]
        for slot, context in enumerate(self.contexts):
            self.decoder.place(slot, context.state)
        for _ in range(STEPS):
            self._grow([context.length + 1 for context in self.contexts])
            logits = self.decoder.decode(self.contexts)
            for context in self.contexts:
                context.length += 1
            agreements.append(self._agrees(logits))
        return all(agreements)

    def later_turn_agrees(self) -> bool:
        for slot, context in enumerate(self.contexts):
            context.state = self.decoder.state(slot)
        return self._read_agrees(unread=0)

    def _read_agrees(self, unread: int) -> bool:
        """Read each sequence up to its last `unread` tokens, and return whether the logits are right."""
        chunks = [Chunk(context, context.length, len(context.tokens) - unread) for context in self.contexts]
        self._grow([chunk.stop for chunk in chunks])
        logits, states = self.decoder.prefill(chunks)
        for chunk, state in zip(chunks, states, strict=True):
            chunk.context.length = chunk.stop
            chunk.context.state = state
        return self._agrees(logits)

    def _grow(self, lengths: list[int]) -> None:
        for context, length in zip(self.contexts, lengths, strict=True):
            self.cache.grow(context, length)
        self.decoder.prepare_pages([pool.highest for pool in self.cache.pools])

    def _agrees(self, logits: Tensor) -> bool:
        """Return whether these are the logits after the tokens that have been read."""
        lengths = [context.length for context in self.contexts]
        expected = torch.stack([whole[length - 1] for whole, length in zip(self.expected, lengths, strict=True)])
        limit = 1e-3 if logits.is_cpu else 1e-2  # the GPU packages' kernels multiply in TF32
        return bool(((logits - expected).norm(dim=-1) <= limit * expected.norm(dim=-1)).all())


def _whole_passes(model: Model) -> list[Tensor]:
    """Return the logits after each token of each sequence, as training computes them in plain PyTorch."""
    pack_mixers(model)
    use_packed_attention(model)
    lengths = list(map(len, SEQUENCES))
    tokens = torch.tensor([token for sequence in SEQUENCES for token in sequence], device=model.device)
    positions = torch.cat([torch.arange(length, device=model.device) for length in lengths])
    layout = AttentionLayout.of(lengths).to(model.device)
    with torch.inference_mode():
        return list(run_flat(model, tokens, positions, layout, with_sparse(reference)).logits[0].split(lengths))
