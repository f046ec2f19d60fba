"""What a model's config says about its positions: how many there are, and how they are counted."""

from typing import Any

from treadle.recipe.sections.data import DataSettings

USUAL_LENGTH = 4096  # the default for `data.max_length`, unless the model has fewer positions
LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
# A config with one of these keys computes its positions. Any other is assumed to look them up in a table.
COMPUTED_POSITION_KEYS = ("rope_parameters", "rope_theta", "rotary_dim", "rotary_pct", "alibi")
# The types whose positions start after the padding token's id, and skip that token.
COUNTS_FROM_PADDING = (
    "camembert",
    "data2vec-text",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
)


def positions_of(config: Any) -> int | None:
    """Return the model's context length, or None if its config does not give one."""
    config = config.get_text_config()
    unused = config.pad_token_id + 1 if config.model_type in COUNTS_FROM_PADDING else 0
    limits = (getattr(config, key, None) for key in LENGTH_KEYS)
    return next((limit - unused for limit in limits if isinstance(limit, int) and limit > 0), None)


def has_position_table(config: Any) -> bool:
    """Return whether positions are looked up in a table, so that a longer sequence cannot even run."""
    return not any(getattr(config.get_text_config(), key, None) for key in COMPUTED_POSITION_KEYS)


def uncounted_token(config: Any) -> int | None:
    """Return the token to which the stock model gives no position. A pack gives it one, so no text may hold it.

    It is None if that token also starts or ends every text. Such a model is not packed.
    """
    config = config.get_text_config()
    if config.model_type not in COUNTS_FROM_PADDING or config.pad_token_id in (
        config.bos_token_id,
        config.eos_token_id,
    ):
        return None
    return config.pad_token_id


def max_length_of(data: DataSettings, config: Any) -> int:
    """Return `data.max_length`, with `auto` resolved."""
    if data.max_length != "auto":
        return data.max_length
    return min(USUAL_LENGTH, positions_of(config) or USUAL_LENGTH)
