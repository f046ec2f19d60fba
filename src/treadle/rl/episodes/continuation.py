"""Finding the earlier turn that a prompt extends, so that the model goes on from the very tokens that it sampled.

A conversation is rendered whole, as a server would render it. It extends a turn if that text begins with the turn's
prompt, and then still shows the turn. Only the text after the turn is tokenised. So the sampled tokens stand in for
another spelling of the same turn, and never for a turn that the agent or the chat template has changed.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.template import ChatTemplate
from treadle.data.chat.tokenising import TextTokenizer
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.messages.parts import MediaReference
from treadle.data.messages.passage import Passage, any_of
from treadle.data.rows import check_text
from treadle.data.sample import Media
from treadle.rl.episodes.turns import Context, PromptMark, Turn

AnyPrompt = Conversation | str | list[int]
Encode = Callable[[], tuple[list[int], tuple[Media, ...]]]


@dataclass(frozen=True)
class ContextEncoder:
    """Turns the prompts of an episode into contexts."""

    encoder: Encoder

    def context_of(self, prompt: AnyPrompt, turns: Sequence[Turn], encode: Encode) -> Context:
        """Return the prompt as a continuation of the latest of `turns` that it extends.

        If it extends none, `encode` gives its tokens and media. Raise BadRow if the template refuses the prompt.
        """
        if isinstance(prompt, list):
            return _extending_ids(prompt, turns) or Context(None, prompt)
        passage = self.encoder.prompt_passage(prompt)
        check_text(passage.text)
        mark = PromptMark(
            len(passage.text),
            _digest(passage.text, passage.media),
            len(prompt.messages) if isinstance(prompt, Conversation) else None,
        )
        if isinstance(prompt, str):
            found = self._extending_text(prompt, turns)
        else:
            found = self._extending_chat(prompt, passage, turns)
        return replace(found or Context(None, *encode()), mark=mark)

    def _extending_chat(self, conversation: Conversation, passage: Passage, turns: Sequence[Turn]) -> Context | None:
        messages = conversation.messages
        adapted: tuple[Message, ...] = ()
        for turn, mark in _longest_first(turns):
            index = mark.messages
            if index is None or index >= len(messages) or messages[index].role != "assistant":
                continue
            stops = self._call_stops if messages[index].calls else self._answer_stops
            stop = stops.search(passage.text, mark.characters)
            if not stop:
                continue
            # The messages as the template gets them. It may get an empty first turn too, so count from the end.
            adapted = adapted or self._template.adapt(conversation).messages[-len(messages) :]
            shown = passage.text[mark.characters : stop.start()]
            if not self._is_same_turn(turn, messages[index], adapted[index], shown):
                continue
            earlier_media = len(turn.context.media)
            if _digest(passage.text[: mark.characters], passage.media[:earlier_media]) != mark.digest:
                continue
            rest = Passage(passage.text[stop.start() :], media=passage.media[earlier_media:])
            return self._after_turn(turn, stop[0], rest)
        return None

    def _is_same_turn(self, turn: Turn, message: Message, adapted: Message, shown: str) -> bool:
        """Return whether `shown`, the template's text for the message, is the turn in the same or another spelling."""
        said = self.encoder.tokenizer.decode(turn.completion.before_stop)
        if shown == said:
            return True
        parts = (adapted.reasoning, adapted.content, *(call.name for call in adapted.calls))
        closing = self.encoder.reasoning.closing
        return (
            _is_echo(message, turn)
            and all(part.strip() in shown for part in parts)
            and (closing in shown) == (closing in said)  # an empty think block may be dropped too, or added
        )

    def _after_turn(self, turn: Turn, stop: str, rest: Passage) -> Context:
        """Return the turn's sampled tokens followed by `rest`, which begins with `stop`, the template's end of turn."""
        expanded = self.encoder.processor.expand(rest, "", [])
        tokenise = self.encoder.text_tokenizer.ids
        ids = tokenise(expanded.passage.text)
        if turn.completion.tokens[-1] not in self.encoder.stop_ids:  # it was cut off, so the template's stop ends it
            before = turn.after()
        elif stop in self._template.inner_stops:  # gpt-oss ends a last answer with one token, and others with another
            before = turn.without_stop()
        else:  # the sampled stop token takes the place of the template's
            before = turn.after()
            ids = ids[len(tokenise(stop)) :]
        return before.extended(ids, expanded.placed(ids))

    def _extending_text(self, text: str, turns: Sequence[Turn]) -> Context | None:
        """Raw text must repeat a turn exactly, with what ended it. Only an end-of-text token may be left out."""
        for turn, mark in _longest_first(turns):
            if mark.messages is not None or not text.startswith(turn.message.content, mark.characters):
                continue
            if _digest(text[: mark.characters]) != mark.digest:
                continue
            rest = text[mark.characters + len(turn.message.content) :]
            ending = self._ending_of(turn)
            if rest.startswith(ending):
                return turn.after().extended(self._ids_in_mid_text(rest.removeprefix(ending)))
            if not turn.completion.stop_string:
                return turn.without_stop().extended(self._ids_in_mid_text(rest))
        return None

    def _ending_of(self, turn: Turn) -> str:
        """Return the sampled text that a raw completion's answer leaves out: from its stop string or stop token on."""
        completion = turn.completion
        if completion.stop_string:
            return "".join(self.encoder.tokenizer.decode(completion.tokens).partition(completion.stop_string)[1:])
        return str(self.encoder.tokenizer.decode(completion.tokens[len(completion.before_stop) :]))

    def _ids_in_mid_text(self, text: str) -> list[int]:
        """Tokenise raw text without the space that SentencePiece puts before a text. A line break absorbs it."""
        tokenise = TextTokenizer(self.encoder.tokenizer).ids
        lead = tokenise("\n")
        ids = tokenise("\n" + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else tokenise(text)

    @property
    def _template(self) -> ChatTemplate:
        assert isinstance(self.encoder.template, ChatTemplate)
        return self.encoder.template

    @functools.cached_property
    def _answer_stops(self) -> re.Pattern[str]:
        return self._stops(self._template.after_answer)

    @functools.cached_property
    def _call_stops(self) -> re.Pattern[str]:
        return self._stops(self._template.after_call)

    def _stops(self, usual: str | None) -> re.Pattern[str]:
        """Return what finds the end of a turn: the template's stop for it, or one that only the model names."""
        named = {self.encoder.tokenizer.decode([token]) for token in self.encoder.stop_ids}
        return any_of(filter(None, {usual, *named.difference(self._template.stops)}))


def _longest_first(turns: Sequence[Turn]) -> list[tuple[Turn, PromptMark]]:
    """Order the turns by the length of their prompt, and then of their answer, which may begin another's.

    Of equal ones, the latest that nothing extends yet comes first.
    """
    parents = {turn.context.parent for turn in turns}
    marked = [(turn, turn.context.mark) for turn in reversed(turns) if turn.context.mark]
    return sorted(marked, key=lambda pair: (-pair[1].characters, -len(pair[0].message.content), pair[0] in parents))


def _extending_ids(ids: list[int], turns: Sequence[Turn]) -> Context | None:
    for turn in sorted(turns, key=lambda turn: -turn.end):
        start = len(turn.context)
        if ids[start : turn.end] != turn.completion.tokens or turn.context.media:
            continue
        if ids[:start] == turn.context.ids:
            return turn.after().extended(ids[turn.end :])
    return None


def _is_echo(message: Message, turn: Turn) -> bool:
    """Return whether a message is the turn's own, but for its calls' ids, its outer whitespace and its stop string."""
    stop_string = (turn.completion.stop_string or "").strip()

    def essence(one: Message) -> tuple[object, ...]:
        content = one.content.strip().removesuffix(stop_string).strip()
        return content, one.reasoning.strip(), [(call.name, call.arguments) for call in one.calls]

    return essence(message) == essence(turn.message) and not message.media


def _digest(text: str, media: Sequence[MediaReference] = ()) -> bytes:
    digest = hashlib.sha256(text.encode())
    for item in media:
        digest.update(item.value if isinstance(item.value, bytes) else repr(item.value).encode())
    return digest.digest()
