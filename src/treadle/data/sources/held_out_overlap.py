"""The check that no row is both trained on and held out."""

import numpy as np
from numpy.typing import NDArray

from treadle.data.sources.prepare import PreparedData
from treadle.runtime.errors import InputError


def check_no_overlap(train: PreparedData, held_out: PreparedData, streamed: bool) -> None:
    """Raise InputError if a row of a file is in both sets, even under different paths. Disjoint slices are fine."""
    trained = _identities(train)
    held_identities = _identities(held_out)
    paths = {identity: path for path, identity in trained.items()}
    shared = paths.keys() & set(held_identities.values())
    if not shared:
        return
    trained_rows = _rows(train, trained, shared)
    for identity, held_rows in _rows(held_out, held_identities, shared).items():
        both = held_rows if streamed else np.intersect1d(held_rows, trained_rows.get(identity, []))
        if len(both):
            path = next(path for path in held_identities if held_identities[path] == identity)
            raise _refusal(path, paths[identity], int(both.min()), streamed)


def _identities(prepared: PreparedData) -> dict[str, str]:
    """Return the digest that identifies each file's content, by path."""
    return {
        path: found.identity(path)
        for found_in_path in prepared.found
        for found in found_in_path
        for path in found.paths
    }


def _rows(prepared: PreparedData, identities: dict[str, str], wanted: set[str]) -> dict[str, NDArray[np.int64]]:
    """Return the numbers of the rows that gave samples, for each of the `wanted` files."""
    rows: dict[str, NDArray[np.int64]] = {}
    for store_index, _, records in prepared.samples.by_store():
        if (identity := identities[prepared.parsers[store_index].path]) in wanted:
            rows[identity] = np.union1d(rows.get(identity, records["row"][:0]), records["row"])
    return rows


def _refusal(held_path: str, trained_path: str, row: int, streamed: bool) -> InputError:
    alias = "" if held_path == trained_path else f", as {trained_path}"
    advice = "Give each its own files"
    if not streamed:  # a stream reads whole files
        advice += ", or slices such as split: train[:90%] and train[90%:], or set data.held_out in place of data.eval"
    return InputError(
        f"data.eval: {held_path}, row {row}, is in data.train too{alias}, so it would not be held out. {advice}. "
        "To measure the training rows on purpose, give a copy of the file."
    )
