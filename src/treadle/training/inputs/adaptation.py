"""What a LoRA run takes from `lora.init` and from its data: the token rows to train, and the base under the adapter."""

from pathlib import Path

import numpy as np

from treadle.models.lora.adapter_files import nf4_scales_of
from treadle.models.lora.init_adapter import InitAdapter
from treadle.models.lora.untrained_tokens import untrained_tokens
from treadle.models.stock import towers_of
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.training.inputs.run_data import RunData

CHUNK = 2**22  # tokens that are scanned at once


def adaptation_of(recipe: Recipe, data: RunData, source: SourceModel) -> Adaptation:
    """Return the token rows that LoRA trains, and how `lora.init` changes the base model."""
    lora = recipe.lora
    if not lora:
        return Adaptation()
    tokens = set()
    if lora.untrained_tokens == "train":
        tokens = untrained_tokens(source, *_special_tokens_in_use(recipe, data))
    # A resumed run may no longer need its first adapter. One that does is refused when its weights are loaded.
    if not lora.init or not Path(lora.init).exists():
        return Adaptation(token_rows=tuple(sorted(tokens)))

    adapter = InitAdapter.open(lora, source.architecture)
    adapter.check_base(recipe.model.config)
    own_head = adapter.unties(source.architecture)
    if own_head:
        source = source.with_own_head()
    vocabulary = min(len(data.encoder.tokenizer), source.config.get_text_config().vocab_size)
    own_tokens = adapter.tokens(source)
    if unknown := [token for token in own_tokens if not 0 <= token < vocabulary]:
        raise InputError(
            f"lora.init: {adapter.folder} has a row for token {min(unknown)}, which the tokenizer lacks; "
            "give the data.add_tokens and the data.chat_template that it was trained with"
        )
    tokens |= own_tokens - set(source.new_tokens)
    return Adaptation(
        token_rows=tuple(sorted(tokens)),
        base_change=adapter.base_change(source),
        init_digest=adapter.digest,
        nf4_scales=nf4_scales_of(adapter.folder),
        own_head=own_head,
    )


def frozen_towers(recipe: Recipe, data: RunData, source: SourceModel) -> tuple[str, ...]:
    """Return the parts of the towers that are frozen. Unused ones are not, if `lora.init` has adapters on them."""
    lora = recipe.lora
    model = source.architecture
    has_init = lora and lora.init and Path(lora.init).exists()
    if lora and has_init and InitAdapter.open(lora, model).reaches(towers_of(model)):
        return tuple(recipe.towers.freeze)
    return (*recipe.towers.freeze, *data.unused_towers)


def _special_tokens_in_use(recipe: Recipe, data: RunData) -> tuple[set[int], set[int]]:
    """Return the added and stop tokens that the model reads in training, and those that it learns to write."""
    encoder = data.encoder
    special = np.array(sorted({*encoder.tokenizer.added_tokens_decoder, *encoder.stop_ids}), dtype=np.int32)

    def special_tokens_in(column: str) -> set[int]:
        found = set()
        for store, _, _ in data.train.samples.stores:
            tokens = store.arrays[column]
            for start in range(0, len(tokens), CHUNK):
                found.update(special[np.isin(special, tokens[start : start + CHUNK], kind="table")].tolist())
        return found

    inputs = special_tokens_in("tokens")
    targets = special_tokens_in("targets")
    if not recipe.data.train:  # a `Trainer` gets its rows later, and they may show any of the template's tokens
        template = str(encoder.tokenizer.chat_template)
        added = encoder.tokenizer.added_tokens_decoder
        inputs.update(number for number, token in added.items() if token.content in template)
    if recipe.objective.sampling or data.streamed or data.transform:  # then not all targets are in the stored rows
        targets.update(encoder.stop_ids)
    if encoder.mask is not None:
        inputs.add(encoder.mask)
    return inputs, targets
