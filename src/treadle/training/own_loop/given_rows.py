"""From the rows that a user's own loop passes to `Trainer` to one step, by the same path as a file's rows."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.data.chat.outcome import WARNINGS, RowOutcome
from treadle.data.formats.row_parser import DETECTION_ROWS, RowParser
from treadle.data.readers.python_rows import numbered_rows
from treadle.data.readers.reader import Numbered
from treadle.data.sample import Sample
from treadle.data.sources.row_counts import RowCounts
from treadle.data.sources.shares import all_have_media, convert_share, join_shares
from treadle.data.sources.source import Step
from treadle.data.sources.store import add_to_digest
from treadle.parallel.mesh import Mesh
from treadle.recipe.sections.data import DataFile
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.runtime.errors import InputError
from treadle.runtime.peers import ALONE, Peers
from treadle.training.inputs.run_inputs import RunInputs

Rows = Iterable[Mapping[str, Any]]

NAME = "rows"  # stands for a file's path, so errors say "rows, row 3", and media are found from the working directory


class GivenRows:
    """Turns rows into steps, and says once of each kind what happened to them. All ranks call it with the same rows."""

    def __init__(self, recipe: Recipe, inputs: RunInputs, mesh: Mesh, display: Display, peers: Peers = ALONE) -> None:
        """The `peers` each tokenise a share of the rows."""
        self.inputs = inputs
        self.first_rows: tuple[RowParser, list[Numbered]] | None = None  # they show an export how to prompt the model
        self._recipe = recipe
        self._mesh = mesh
        self._peers = peers
        self._display = display
        self._reported: set[str] = set()

    def step(self, rows: Rows, number: int | None) -> Step:
        """Return the rows as training step `number`, or with None as held-out rows."""
        mesh = self._mesh
        parser, numbered = mesh.on_all_ranks(lambda: self._parse(rows))
        outcomes = self._convert_together(parser, numbered)
        if outcomes is None:
            outcomes = mesh.on_all_ranks(lambda: self._convert(parser, numbered, ALONE))
            self._check_ranks_agree(_samples_of(outcomes))
        samples, counts = mesh.on_all_ranks(lambda: self._finish(parser, numbered, outcomes, number))
        return Step(samples, position=None, metrics={"dropped_rows": counts.read - counts.kept})

    def _parse(self, rows: Rows) -> tuple[RowParser, list[Numbered]]:
        """Number the rows, and detect their format."""
        data = self.inputs.data
        numbered = numbered_rows(rows, NAME)
        if not numbered:
            raise InputError(f"{NAME}: the list is empty; skip the step when there is nothing to train on")
        file = DataFile(path=NAME)
        parser = RowParser.detect(NAME, file, self._recipe.data, data.row_spec, data.encoder.prints_calls, numbered)
        return parser, numbered

    def _convert_together(self, parser: RowParser, numbered: list[Numbered]) -> list[RowOutcome] | None:
        """Convert a share of the rows on each rank. Return None if each rank has to convert them all.

        That is so if the ranks' rows differ, which they may in a column that is not used.
        """
        peers = self._peers
        if peers.count == 1 or len(set(peers.gather(hashlib.sha256(ascii(numbered).encode()).digest()))) > 1:
            return None
        outcomes = self._convert(parser, numbered, peers)
        return outcomes if all_have_media(peers, _samples_of(outcomes)) else None

    def _convert(self, parser: RowParser, numbered: list[Numbered], peers: Peers) -> list[RowOutcome]:
        workers = self.inputs.data.loader.workers
        assert workers
        return join_shares(peers.gather(convert_share(parser, numbered, workers, peers)))

    def _finish(
        self, parser: RowParser, numbered: list[Numbered], outcomes: list[RowOutcome], number: int | None
    ) -> tuple[list[Sample], RowCounts]:
        """Count and report what became of the rows, and return the objective's samples of them."""
        counts = RowCounts()
        for outcome in outcomes:
            counts.count(outcome)
        samples = _samples_of(outcomes)
        if not samples:
            examples = [example for reason in counts.dropped for example in counts.examples[reason]]
            raise InputError("\n  ".join([f"{NAME}: no sample remains of {counts.read:,} rows", *examples]))
        self._report(parser, counts)
        if number and not self.first_rows:
            self.first_rows = (parser, numbered[:DETECTION_ROWS])
        return self.inputs.data.varied(samples, number), counts

    def _report(self, parser: RowParser, counts: RowCounts) -> None:
        """Print the rows' format, and each reason to drop or change a row, the first time that it comes up."""
        self._say_once(str(parser), f"{NAME}: {parser}")
        for reason in counts.dropped:
            example = counts.examples[reason][0]
            self._say_once(reason, f"warning: rows are dropped, {reason} ({example}); dropped_rows counts them")
        for note, count in counts.notes.items():
            self._say_once(note, f"warning: {WARNINGS[note]}" if note in WARNINGS else f"kept, {note}: {count:,}")

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            self._display.fact("data", text)

    def _check_ranks_agree(self, samples: list[Sample]) -> None:
        """Refuse rows that the caller has split among the ranks, of which each would train only its share again."""
        if self._mesh.world == 1:
            return
        digest = hashlib.sha256()
        for sample in samples:
            add_to_digest(digest, sample)
            digest.update(b"".join(value.tobytes() for value in sample.values.values()))
        digests = self._mesh.gather(digest.digest())
        if len(set(digests)) > 1:
            other = next(rank for rank, found in enumerate(digests) if found != digests[0])
            raise InputError(
                f"{NAME}: ranks 0 and {other} were given different rows. Give every rank all of the step's rows, in "
                "the same order; the Trainer splits them. If you draw them at random, use one seed on all ranks."
            )


def _samples_of(outcomes: list[RowOutcome]) -> list[Sample]:
    return [sample for outcome in outcomes for sample in outcome.samples]
