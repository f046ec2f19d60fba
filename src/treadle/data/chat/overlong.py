"""Ways to make a sequence fit the length limit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from treadle.data.messages.conversation import Conversation
from treadle.data.sample import Sample


@dataclass(frozen=True, slots=True)
class UncutSample:
    """A sample before the length limit is applied. For a very long text it holds only the tokens that might be kept."""

    sample: Sample
    omitted: int = 0  # how many more tokens the text has
    turns: tuple[int, ...] = ()  # the indices of the messages that it supervises
    turn_ends: dict[int, int] = field(default_factory=dict)  # the token at which each of those ends, if it is too long

    def __len__(self) -> int:
        return len(self.sample) + self.omitted


def whole_turns(
    conversation: Conversation, uncut: UncutSample, limit: int, encode: Callable[[Conversation], list[UncutSample]]
) -> Iterator[UncutSample]:
    """Yield the sequence with only the turns that end within the limit, or nothing if no answer does.

    The shorter conversation is rendered again, since templates may write a last answer in its own way.
    """
    if len(uncut) <= limit:
        yield uncut
        return
    turns = [index for index in uncut.turns if uncut.turn_ends[index] <= limit]
    if len(turns) == len(uncut.turns):  # only the text after the last answer is over the limit
        yield UncutSample(truncated(uncut.sample, max(uncut.turn_ends.values())), turns=uncut.turns)
        return
    while turns and conversation.messages[turns[-1]].role != "assistant":
        turns.pop()
    if not turns:
        return
    kept = set(turns)
    messages = conversation.messages[: turns[-1] + 1]
    messages = tuple(message if index in kept else message.as_context() for index, message in enumerate(messages))
    shorter = replace(conversation, messages=messages)
    for sequence in encode(shorter):
        yield from whole_turns(shorter, sequence, limit, encode)


def whole_stretches(sample: Sample, limit: int) -> Sample | None:
    """Cut a sample after the last run of supervised tokens that ends within the limit. None if there is no such run."""
    if len(sample) <= limit:
        return sample
    scored = sample.weights[:limit] != 0
    ends = np.flatnonzero(scored[:-1] & ~scored[1:]) + 2  # position t is scored on token t + 1
    return truncated(sample, int(ends[-1])) if len(ends) else None


def pieces(sample: Sample, limit: int) -> list[Sample]:
    """Split a document into samples of at most `limit` tokens."""
    cuts = [*range(0, len(sample), limit), len(sample)]
    if len(cuts) > 2 and cuts[-1] - cuts[-2] == 1:
        cuts[-2] -= 1  # alone in a piece, the EOS would not be predicted
    return [_slice(sample, start, end) for start, end in pairwise(cuts)]


def truncated(sample: Sample, limit: int, keep_end: bool = False) -> Sample:
    """Keep at most `limit` tokens, from the start or from the end. A cut never falls inside an image or a clip."""
    limit = next((media.start for media in sample.media if media.start < limit < media.end), limit)
    start = max(len(sample) - limit, 0) if keep_end else 0
    cut = _slice(sample, start, start + limit)
    return replace(cut, media=tuple(media for media in sample.media if media.end <= limit))


def _slice(sample: Sample, start: int, end: int) -> Sample:
    """Return the tokens `start:end` as a sample. Its last token has no target."""
    tokens = sample.tokens[start:end].copy()
    scored = slice(start, start + max(len(tokens) - 1, 0))
    weights = np.append(0, sample.weights[scored])[: len(tokens)]
    return Sample.from_labels(tokens, weights, np.append(0, sample.targets[scored])[: len(tokens)])
