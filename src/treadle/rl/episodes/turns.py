"""An episode's tokens, as a tree of turns. Sampled tokens are stored once, and are never tokenised again.

A turn is one completion with the context that it was sampled in. That context is an earlier turn, its parent, followed
by more tokens; or it stands alone. A branch is a path of turns that is trained as one sequence.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treadle.data.messages.conversation import Message
from treadle.data.sample import Media
from treadle.sampling.sampler import Completion


@dataclass(frozen=True)
class PromptMark:
    """What recognises a prompt at the start of a later one, without keeping its text."""

    characters: int
    digest: bytes  # of its text and its media
    messages: int | None = None  # how many it has; None for raw text


@dataclass(frozen=True, eq=False)
class Context:
    """The tokens that a turn is sampled after: all those up to the end of `parent`, and then `added`."""

    parent: "Turn | None"
    added: Sequence[int]
    media: tuple[Media, ...] = ()  # the parent's too, at their indices among all the tokens
    mark: PromptMark | None = None  # of the text that the tokens stand for, if a later prompt may extend it
    start: int = 0  # the index of the first token of `added`

    def __len__(self) -> int:
        return self.start + len(self.added)

    @property
    def routes_from(self) -> int:
        """The number of tokens whose MoE routes earlier turns have recorded: all up to the parent's last but one."""
        return max(0, self.start - 1)

    @property
    def ids(self) -> list[int]:
        pieces = [self.added]
        turn = self.parent
        while turn:
            pieces += [turn.completion.tokens, turn.context.added]
            turn = turn.context.parent
        return list(itertools.chain.from_iterable(reversed(pieces)))

    def extended(self, tokens: Sequence[int], media: Sequence[Media] = ()) -> Self:
        """Return the context with more tokens at its end. `media` are at their indices among those."""
        moved = (replace(item, start=len(self) + item.start) for item in media)
        return replace(self, added=[*self.added, *tokens], media=(*self.media, *moved))


@dataclass(frozen=True, eq=False)
class Turn:
    """One completion, in its context."""

    context: Context
    completion: Completion
    message: Message  # the completion as the agent or the tools got it

    @property
    def end(self) -> int:
        """The number of tokens in the context and the completion."""
        return len(self.context) + len(self.completion.tokens)

    def after(self) -> Context:
        """Return the context that ends with this turn, and so continues its branch."""
        return Context(self, (), self.context.media, start=self.end)

    def without_stop(self) -> Context:
        """Return the context that has this turn's tokens without its stop token. It starts a branch."""
        return self.context.extended(self.completion.before_stop)


@dataclass(frozen=True)
class Branch:
    """Turns of which each extends the one before. Only their completions are trained."""

    turns: list[Turn]

    @property
    def context(self) -> list[int]:
        """The tokens before the first turn. They may hold turns of other branches, which are trained there."""
        return self.turns[0].context.ids

    @property
    def tokens(self) -> list[int]:
        """All that follows `context`."""
        return [token for piece, _ in self._pieces() for token in piece]

    @property
    def sampled(self) -> list[bool]:
        """Whether each of `tokens` was sampled."""
        return [is_sampled for piece, is_sampled in self._pieces() for _ in piece]

    @property
    def log_probs(self) -> list[float]:
        """The sampler's, of the sampled tokens."""
        return [value for turn in self.turns for value in turn.completion.log_probs]

    @property
    def media(self) -> tuple[Media, ...]:
        return self.turns[-1].context.media

    @property
    def routes(self) -> NDArray[np.integer] | None:
        """The experts of each token but the last, with those of `context`, if the sampler recorded them.

        A token keeps the route of the first turn that read it, under which the token after it was drawn. A later turn
        has the same one, unless the KV cache was evicted or the weights were updated in between.
        """
        pieces = []
        turn: Turn | None = self.turns[-1]
        while turn:
            if turn.completion.routes is None:
                return None
            pieces.append(turn.completion.routes)
            turn = turn.context.parent
        return np.concatenate(pieces[::-1])

    def _pieces(self) -> Iterable[tuple[Sequence[int], bool]]:
        first, *later = self.turns
        yield first.completion.tokens, True
        for turn in later:
            yield turn.context.added, False
            yield turn.completion.tokens, True


def branches_of(turns: Iterable[Turn]) -> list[Branch]:
    """Put each turn into exactly one branch. A turn's first child continues its branch, and any other starts one."""
    branches = []
    ending_at: dict[Turn | None, Branch] = {}
    for turn in turns:
        branch = ending_at.pop(turn.context.parent, None)
        if branch is None:
            branch = Branch([])
            branches.append(branch)
        branch.turns.append(turn)
        ending_at[turn] = branch
    return branches
