"""Pre-tokenised rows: token ids, with the masks and positions that other trainers write beside them."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from treadle.data.messages.literals import structured
from treadle.data.rows import BadRow, Row, brief
from treadle.data.sample import IGNORE, Sample

LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", "prompt_lengths", *LOSS_MASKS)


@dataclass(frozen=True, slots=True)
class Pretokenised:
    """The samples of a pre-tokenised row."""

    samples: tuple[Sample, ...]  # several, if the row was packed


def read_tokens(row: Row) -> Pretokenised:
    """Read a pre-tokenised row: apply its loss masks, remove its padding, and split it if it was packed."""
    ids = _integers(row, "input_ids")
    labels = _integers(row, "labels", len(ids)) if "labels" in row else ids.copy()
    for key in LOSS_MASKS:
        labels[~_mask(row, key, len(ids))] = IGNORE
    prompt_length = structured(row.get("prompt_lengths", 0), "prompt_lengths")
    if type(prompt_length) is not int or not 0 <= prompt_length <= len(ids):
        raise BadRow(f"prompt_lengths should be a number from 0 to {len(ids)}, not {brief(prompt_length)}")
    labels[:prompt_length] = IGNORE
    unpadded = np.flatnonzero(_mask(row, "attention_mask", len(ids)))
    if (np.diff(unpadded) != 1).any():
        raise BadRow("attention_mask has zeros between its ones; padding goes at the ends")
    starts = _starts(row, len(ids), unpadded)
    ids = ids[unpadded]
    labels = labels[unpadded]
    if (ids < 0).any() or ((labels < 0) & (labels != IGNORE)).any():
        raise BadRow(f"token ids cannot be negative, except for {IGNORE} in labels")
    scored = np.flatnonzero(labels[:-1] != IGNORE)
    if len(scored) > 1 and (labels[scored] != ids[scored]).any() and (labels[scored] == ids[scored + 1]).all():
        raise BadRow("labels are already shifted by one; give each label at the place of its own token")
    samples = [
        Sample.from_labels(ids[start:end], np.ones(end - start), labels[start:end])
        for start, end in pairwise([*starts, len(ids)])
        if end > start
    ]
    return Pretokenised(tuple(samples))


def _starts(row: Row, length: int, unpadded: NDArray[np.intp]) -> list[int]:
    """Return where each sequence of a packed row begins, among its tokens that are not padding."""
    if "position_ids" in row:
        positions = _integers(row, "position_ids", length)[unpadded]
        if positions[:1].any() or ((np.diff(positions) != 1) & (positions[1:] != 0)).any():
            raise BadRow("position_ids should count up from 0, and go back to 0 where a new sequence starts")
        return np.flatnonzero(positions == 0).tolist()
    if "seq_lengths" in row:
        lengths = _integers(row, "seq_lengths")
        if (lengths < 1).any() or lengths.sum() != len(unpadded):
            raise BadRow(f"seq_lengths should be positive and add up to the {len(unpadded)} tokens")
        return (np.cumsum(lengths) - lengths).tolist()
    return [0]


def _integers(row: Row, key: str, length: int | None = None, types: tuple[type, ...] = (int,)) -> NDArray[np.int64]:
    """Return a column as an array of integers. Raise BadRow if it is anything else, or not of this `length`."""
    values = structured(row.get(key), key)
    if not isinstance(values, list):
        raise BadRow(f"{key} should be a list of whole numbers, not {brief(values)}")
    for value in values:
        if type(value) not in types or abs(value) >= 2**31:
            raise BadRow(f"{key} should hold whole numbers below 2^31, not {brief(value)}")
    if length is not None and len(values) != length:
        raise BadRow(f"{key} has {len(values)} values, but input_ids has {length}")
    return np.array(values, dtype=np.int64)


def _mask(row: Row, key: str, length: int) -> NDArray[np.bool_]:
    """Return a column of zeros and ones as booleans. An absent column is all true."""
    values = _integers(row, key, length, (int, bool)) if key in row else np.ones(length, dtype=np.int64)
    if ((values != 0) & (values != 1)).any():
        raise BadRow(f"{key} should hold only 0 and 1")
    return values.astype(bool)
