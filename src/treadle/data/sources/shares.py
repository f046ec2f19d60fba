"""Tokenising together: ranks that need the same rows each convert a share of them, and exchange the results."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from treadle.data.chat.outcome import RowOutcome
from treadle.data.formats.row_parser import RowParser
from treadle.data.readers.reader import Numbered
from treadle.data.sample import Sample
from treadle.data.sources.row_counts import convert_rows
from treadle.data.workers import DataWorkers
from treadle.runtime.errors import TreadleError
from treadle.runtime.peers import Peers


@dataclass
class Share:
    """One rank's outcomes of some rows: those of row `first`, and of every `Peers.count`-th after it."""

    first: int
    outcomes: list[RowOutcome] = field(default_factory=list)
    error: TreadleError | None = None  # what stopped it, at its next row


def convert_share(
    parser: RowParser, rows: Iterable[Numbered], workers: DataWorkers, peers: Peers, dealt: int = 0
) -> Share:
    """Convert this rank's share of the rows. `dealt` rows came before them, so that short files take turns too."""
    share = Share(first=(peers.rank - dealt) % peers.count)
    try:
        for outcome in convert_rows(parser, rows, workers, slice(share.first, None, peers.count)):
            share.outcomes.append(outcome)
    except TreadleError as error:  # the other ranks must hear of it, or they would wait for this one
        share.error = error
    return share


def join_shares(shares: Sequence[Share]) -> list[RowOutcome]:
    """Return all ranks' outcomes in the order of the rows, or raise the error of the first row that had one."""
    if failed := [share for share in shares if share.error]:
        earliest = min(failed, key=lambda share: (len(share.outcomes), share.first))
        assert earliest.error
        raise earliest.error
    in_turn = (share.outcomes for share in sorted(shares, key=lambda share: share.first))
    return [outcome for turn in itertools.zip_longest(*in_turn) for outcome in turn if outcome]


def all_have_media(peers: Peers, samples: Iterable[Sample]) -> bool:
    """Return whether every rank finds the samples' media files. All ranks call it, with the same samples.

    Downloaded and embedded media are written to the cache of the machine that converted the row.
    """
    files = {file for sample in samples for media in sample.media for file in media.files}
    return peers.count == 1 or not files or all(peers.gather(all(Path(file).is_file() for file in files)))
