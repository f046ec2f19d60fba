"""`Choice`: one completion, read into what the client gets. A whole answer is one `Delta`, and a stream is many."""

import hashlib
from array import array
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle.data.messages.conversation import Message, ToolCall
from treadle.sampling.detokenizer import Detokenizer
from treadle.sampling.sampler import Completion, Request
from treadle.serving.answers.splitting import Piece, StopCutter, TurnSplitter
from treadle.serving.calls import Call
from treadle.serving.served_model import ServedModel


class ScoredToken(NamedTuple):
    token: int
    log_prob: float | None  # a prompt's first token has none
    top: dict[int, float]
    offset: int  # of its first character, in the choice's text


@dataclass
class Delta:
    """What a choice has gained since it was last read."""

    index: int
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    scored: list[ScoredToken] | None = None  # if the call asks for log-probabilities
    finish_reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.scored or self.finish_reason)


@dataclass(eq=False)
class Choice:
    """Reads one completion of a text prompt, a few tokens at a time."""

    model: ServedModel
    call: Call
    request: Request
    index: int  # among all the choices of the HTTP request
    # The completion so far, and how many of its tokens are whole. The decoding thread replaces the pair at once.
    progress: tuple[Completion, int] = field(default_factory=lambda: (Completion(), 0))
    ended: bool = False  # `progress` is final

    def __post_init__(self) -> None:
        self._cutter = StopCutter(self.call.stop_strings)
        # As in `generate`, a chat's answer is decoded on its own, and so begins with no space of SentencePiece's.
        context = () if self.call.chat else self.request.prompt
        self._detokenizer = Detokenizer(self.model.encoder.tokenizer, context)
        self._started = False
        self._read = 0  # tokens
        self._offset = 0  # characters
        self._texts: list[str] = []
        self._taken = 0  # of those texts

    @property
    def unread(self) -> int:
        """The number of tokens that `read` has to go through."""
        echoed = len(self.request.prompt) if self.call.echo and not self._started else 0
        return self.progress[1] - self._read + echoed

    @property
    def message(self) -> Message:
        """The whole answer, once its end has been read."""
        return Message("assistant", "".join(self._texts))

    def read(self) -> Delta:
        """Return what is new. After the completion has ended, that is all the rest."""
        completion, count = self.progress
        delta = Delta(self.index, scored=None if self.call.top_log_probs is None else [])
        if not self.ended and (not count or (self.request.score_prompt and not completion.prompt_scores)):
            return delta
        if not self._started:
            self._started = True
            self._begin(delta)
        for place in range(self._read, min(count, self.request.max_tokens)):  # a diffusion block may reach further
            token = completion.tokens[place]
            if token == self.model.mask and not self.ended:  # the block decoder has yet to fill this place
                break
            self._read += 1
            if delta.scored is not None:
                top = completion.top_log_probs[place] if self.request.top_log_probs else {}
                delta.scored.append(ScoredToken(token, completion.log_probs[place], top, self._offset))
            if token not in self.request.stop_ids:
                self._add_token(token)
        if self.ended:
            for piece in [*self._cutter.add(Piece(self._detokenizer.rest())), *self._cutter.rest()]:
                self._add(piece)
            delta.finish_reason = "length" if completion.truncated or not self.request.max_tokens else "stop"
        self._take(delta)
        return delta

    def _next_piece(self, token: int) -> Piece:
        return Piece(self._detokenizer.add(token), self.model.encoder.reasoning.special.get(token, ""))

    def _add_token(self, token: int) -> None:
        piece = self._next_piece(token)
        self._offset += len(piece.visible)
        for settled in self._cutter.add(piece):
            self._add(settled)

    def _begin(self, delta: Delta) -> None:
        if self.call.echo:
            self._echo(delta)

    def _add(self, piece: Piece) -> None:
        self._texts.append(piece.visible)

    def _take(self, delta: Delta) -> None:
        delta.content += "".join(self._texts[self._taken :])
        self._taken = len(self._texts)

    def _echo(self, delta: Delta) -> None:
        """Begin the text with the prompt, and the log-probabilities with those of its tokens."""
        encoder = self.model.encoder
        given = self.call.prompt if isinstance(self.call.prompt, str) else None
        # The tokens that the tokenizer has put before a text, such as BOS, are no part of that text.
        is_added = given is not None and not given.startswith(encoder.tokenizer.decode(encoder.start_ids))
        added = len(encoder.start_ids) if is_added else 0
        scores = self.progress[0].prompt_scores
        detokenizer = Detokenizer(encoder.tokenizer)
        texts = []
        for place, token in enumerate(self.request.prompt):
            if delta.scored is not None and scores:
                log_prob = scores.log_probs[place - 1] if place else None
                top = scores.top_log_probs[place - 1] if place and self.request.top_log_probs else {}
                delta.scored.append(ScoredToken(token, log_prob, top, self._offset))
            texts.append(detokenizer.add(token) if place >= added else "")
            self._offset += len(texts[-1])
        delta.content = "".join([*texts, detokenizer.rest()]) if given is None else given
        self._offset = len(delta.content)


class ChatChoice(Choice):
    """Reads one completion of a chat, and keeps its reasoning and its tool calls apart."""

    _calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> Message:
        content = "".join(self._splitter.content.pieces)
        return Message("assistant", content, reasoning="".join(self._splitter.reasoning.pieces), calls=self._calls)

    def _begin(self, delta: Delta) -> None:
        parser = self.model.parser if self.call.tool_choice.allowed else ""
        self._parser = None if isinstance(parser, str) else replace(parser, tools=self.call.tools)
        self._answer_start = self.model.answer_start(self.call)
        self._context = self.request.prompt[: len(self.request.prompt) - len(self._answer_start)]
        marks = self.model.encoder.reasoning
        call_opening = self._parser.opening if self._parser else None
        self._splitter = TurnSplitter(marks, bool(marks.prefill(self._context)), call_opening)
        for token in self._answer_start:
            self._add(self._next_piece(token))

    def _add(self, piece: Piece) -> None:
        self._splitter.add(piece)

    def _take(self, delta: Delta) -> None:
        if self.ended:
            self._calls = delta.calls = self._find_calls()
            self._splitter.end(bool(self._calls))
            if self._calls:
                delta.finish_reason = "tool_calls"
        delta.reasoning = self._splitter.reasoning.take()
        delta.content = self._splitter.content.take()

    def _find_calls(self) -> tuple[ToolCall, ...]:
        """Return the ended turn's calls. Their ids depend only on the tokens, since some templates print them."""
        completion = self.progress[0]
        text = self._splitter.call_text
        if not self._parser or not text or completion.truncated:
            return ()
        found = self._parser.find_calls(text, [*self._answer_start, *completion.tokens], self._context)
        digest = hashlib.sha256(array("q", [*self.request.prompt, *completion.tokens])).hexdigest()
        calls = [ToolCall(f"call_{digest[:20]}{number:04}", *call) for number, call in enumerate(found)]
        return tuple(calls if self.call.tool_choice.parallel else calls[:1])
