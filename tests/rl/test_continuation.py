"""Which tokens a later call of an episode gets. The oracle is the text that a server would give the model."""

import importlib.util
import re
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

import tiny
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.template import CALL, RESULT, TOOL
from treadle.data.messages.conversation import Conversation, Message
from treadle.recipe.sections.data import DataSettings
from treadle.recipe.sections.model import ModelSettings
from treadle.rl.episodes.continuation import ContextEncoder
from treadle.rl.episodes.turns import Turn, branches_of
from treadle.sampling.sampler import Completion

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
MARKUP = re.compile(r"<[|\uff5c][^<>'\" ]+>|<\w+\|>|</s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
# The tokens that each family's generation config names.
STOPS = {
    "qwen": ["<|im_end|>"],
    "smollm2": ["<|im_end|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "gemma3": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "llama3": ["<|eot_id|>"],
    "mistral": ["</s>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "lfm2": ["<|im_end|>"],
    "nemotron": ["<|im_end|>"],
}
QUESTION = Message("user", "Go.")
MORE = Message("user", "More.")


def encoder_of(tokenizer, folder, stops=(), **data):
    tokenizer.save_pretrained(folder)
    eos = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(stops))]
    LlamaConfig(vocab_size=len(tokenizer), eos_token_id=eos).save_pretrained(folder)
    return Encoder.load(ModelSettings(name=str(folder)), DataSettings(train="unused", **data))


class Player:
    """Plays the model in one episode."""

    def __init__(self, encoder):
        self.encoder = encoder
        self.contexts = ContextEncoder(encoder)
        self.turns = []

    def context(self, prompt):
        encode = lambda: (prompt, ()) if isinstance(prompt, list) else self.encoder.encode_prompt(prompt)  # noqa: E731
        return self.contexts.context_of(prompt, self.turns, encode)

    def answer(self, prompt, tokens, message, **ending):
        message = Message("assistant", message) if isinstance(message, str) else message
        self.turns.append(Turn(self.context(prompt), Completion(tokens, [0.0] * len(tokens), **ending), message))
        return self.turns[-1]

    def text(self, prompt):
        return self.encoder.tokenizer.decode(self.context(prompt).ids)


def play_under(name, thinks, folder):
    """Play a call, an answer and another answer, each as the template itself writes it. Return the player."""
    source = (TEMPLATES / f"{name}.jinja").read_text()
    stops = next(stops for family, stops in STOPS.items() if name.startswith(family))
    tokenizer = tiny.tokenizer(chat_template=source, bos_token="<|endoftext|>")
    tokenizer.add_special_tokens({"eos_token": stops[0]})
    tokenizer.add_tokens(sorted({*MARKUP.findall(source), *stops}), special_tokens=True)
    encoder = encoder_of(tokenizer, folder, stops, template_args={"enable_thinking": True} if thinks else {})
    player = Player(encoder)
    thought = "Thought." if thinks else ""
    script = [(Message("assistant", "Five.", reasoning=thought), MORE), (Message("assistant", "Yes."), None)]
    if encoder.prints_calls:
        script.insert(0, (replace(CALL, reasoning=thought), RESULT))
    conversation = Conversation((QUESTION,), (TOOL,) if encoder.prints_calls else ())
    for answer, reply in script:
        served = encoder.prompt_passage(conversation).text
        assert player.text(conversation) == served
        answered = replace(conversation, messages=(*conversation.messages, answer))
        written = encoder.template.render(encoder.template.adapt(answered))
        said = written.removeprefix(served) if written.startswith(served) else answer.content
        tokens = encoder.tokenizer.encode(said + stops[-1 if answer.calls else 0])
        end = next(index for index, token in enumerate(tokens) if token in encoder.stop_ids)
        player.answer(conversation, tokens[: end + 1], answer)
        conversation = replace(answered, messages=(*answered.messages, reply))
    return player


@pytest.mark.parametrize(
    ("name", "thinks", "turns"),
    [
        ("smollm2", False, [2]),
        ("qwen2_5", False, [3]),
        ("qwen3", True, [2, 1]),
        ("llama3_1", False, [3]),
        ("gptoss", True, [2, 1]),
        ("gptoss", False, [2, 1]),
        ("gemma4", True, [2, 1]),
        ("glm4_7", True, [2, 1]),
    ],
)
def test_the_model_reads_what_it_would_when_served(name, thinks, turns, tmp_path):
    assert [len(branch.turns) for branch in branches_of(play_under(name, thinks, tmp_path).turns)] == turns


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Its tokens are letters, words and `▁`, which it puts before a text as SentencePiece does."""
    letters = ["▁", "\n", *map(chr, range(33, 127))]
    vocabulary = {token: index for index, token in enumerate(["<|im_start|>", "<|im_end|>", *letters, "ab", ";!"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b"), (";", "!")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=tiny.CHATML)
    return encoder_of(tokenizer, tmp_path_factory.mktemp("model"))


def ids(encoder, *tokens):
    return encoder.tokenizer.convert_tokens_to_ids(list(tokens))


def chat(*messages):
    return Conversation(tuple(Message("assistant", one) if isinstance(one, str) else one for one in messages))


END = "<|im_end|>"


@pytest.mark.parametrize(
    ("tokens", "ending", "echo", "shown"),
    [
        (["a", "b", END], {}, "ab", "ab"),
        (["a", "b", END], {}, "ab\n", "ab"),
        (["a", "b"], {"truncated": True}, "ab", "ab"),
        (["a", "b", ";!"], {"stop_string": ";"}, "ab", "ab;!"),
        (["a", "b", ";!"], {"stop_string": ";"}, "ab;", "ab;!"),
    ],
)
def test_an_echo_goes_on_from_the_sampled_tokens(tokens, ending, echo, shown, encoder):
    player = Player(encoder)
    turn = player.answer(chat(QUESTION), ids(encoder, *tokens), "ab", **ending)
    context = player.context(chat(QUESTION, echo, MORE))
    assert context.parent is turn
    assert ids(encoder, "ab")[0] not in context.ids
    assert encoder.tokenizer.decode(context.ids) == encoder.prompt_passage(chat(QUESTION, shown, MORE)).text


@pytest.mark.parametrize(
    "later",
    [
        chat(QUESTION),
        chat(QUESTION, "abc", MORE),
        chat(QUESTION, "a", MORE),
        chat(Message("user", "No."), "ab", MORE),
        chat(Message("system", "Rule."), QUESTION, "ab", MORE),
        chat(QUESTION, Message("assistant", "ab", reasoning="New."), MORE),
    ],
)
def test_any_other_history_is_tokenised_as_it_is(later, encoder):
    player = Player(encoder)
    player.answer(chat(QUESTION), ids(encoder, "a", "b", END), "ab")
    assert (player.context(later).parent, player.context(later).ids) == (None, encoder.prompt_ids(later))


def test_a_second_continuation_shares_the_sampled_tokens_and_does_not_train_them(encoder):
    player = Player(encoder)
    first = player.answer(chat(QUESTION), ids(encoder, "a", "b", END), "ab")
    for letter in "xy":
        player.answer(chat(QUESTION, "ab", MORE), ids(encoder, letter, END), letter)
    player.answer(chat(QUESTION, "ab", MORE, "edited", MORE), ids(encoder, "z", END), "z")
    player.answer(chat(QUESTION, "ab", MORE, "y", MORE), ids(encoder, "w", END), "w")
    trained = []
    for branch in branches_of(player.turns):
        assert [*branch.context, *branch.tokens][: first.end] == [*first.context.ids, *first.completion.tokens]
        tokens = [token for token, sampled in zip(branch.tokens, branch.sampled, strict=True) if sampled]
        trained.append(encoder.tokenizer.decode(tokens, skip_special_tokens=True))
    assert trained == ["abx", "yw", "z"]


@pytest.mark.parametrize(
    ("tokens", "ending", "later", "expected", "continues"),
    [
        (["a", "b"], {"truncated": True}, "Qabc", ["a", "b", "c"], True),
        (["a", "b", ";!"], {"stop_string": ";"}, "Qab;! c", ["a", "b", ";!", "▁", "c"], True),
        (["a", "b", ";!"], {"stop_string": ";"}, "Qabc", ["ab", "c"], False),
        (["a", "b", END], {}, f"Qab{END}c", ["a", "b", END, "c"], True),
        (["a", "b", END], {}, "Qabc", ["a", "b", "c"], False),
    ],
)
def test_raw_text_is_continued_only_where_it_is_the_same_text(tokens, ending, later, expected, continues, encoder):
    player = Player(encoder)
    turn = player.answer("Q", ids(encoder, *tokens), "ab", **ending)
    context = player.context(later)
    assert (context.ids, context.parent is turn) == (ids(encoder, "▁", "Q", *expected), continues)


def test_token_ids_extend_a_turn(encoder):
    player = Player(encoder)
    turn = player.answer([5, 6], [7, 8], "", truncated=True)
    assert [player.context(later).parent for later in ([5, 6, 7, 8, 9], [4, 6, 7, 8, 9], [5, 6, 7])] == [
        turn,
        None,
        None,
    ]
