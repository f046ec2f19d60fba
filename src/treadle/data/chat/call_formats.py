"""The ways in which models write tool calls. Each reader takes time in proportion to its text, whatever that holds."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_MALFORMED = 32  # objects that are tried in one text. Each try may read to its end
OBJECT_START = re.compile(r'\{\s*"')
NAME = r"[\w.-]{1,128}"
JSON_WORDS = {"true": True, "false": False, "null": None}
MALFORMED = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)  # what reading a value may raise
GEMMA_QUOTE = '<|"|>'
BARE_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")


class Untyped(str):
    """An argument that was written without quotes, so that only the tool's schema tells its type."""


FoundCall = tuple[str, dict[str, Any]]  # a name and arguments
Reader = Callable[[str], Iterator[FoundCall]]


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


DECODER = json.JSONDecoder(parse_constant=_refuse)


def json_calls(text: str) -> Iterator[FoundCall]:
    """Read `{"name": ..., "arguments": {...}}`, as Hermes, Qwen and Llama write it."""
    for _, call in _objects(text, OBJECT_START):
        arguments = call.get("arguments", call.get("parameters", call.get("args")))
        if isinstance(call.get("name"), str) and call["name"] and isinstance(arguments, dict):
            yield call["name"], arguments


@dataclass(frozen=True)
class NamedJsonCalls:
    """Reads a name after a mark, and then its arguments in JSON, as Mistral, DeepSeek and gpt-oss write them."""

    mark: str

    def __call__(self, text: str) -> Iterator[FoundCall]:
        start = re.compile(rf"{re.escape(self.mark)}\s?((?>{NAME}))[^{{]{{0,80}}\{{")
        for match, arguments in _objects(text, start):
            yield match[1], arguments


def function_tags(text: str) -> Iterator[FoundCall]:
    """Read `<function=name><parameter=key>value</parameter></function>`, as Qwen3-Coder and Nemotron write it."""
    for function in _between(text, "<function=", "</function>"):
        name, _, body = function.partition(">")
        parameters = (parameter.partition(">") for parameter in _between(body, "<parameter=", "</parameter>"))
        if name and "\n" not in name:
            yield name, {key: Untyped(value.removeprefix("\n").removesuffix("\n")) for key, _, value in parameters}


def argument_tags(text: str) -> Iterator[FoundCall]:
    """Read `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`, as GLM writes it."""
    for call in _between(text, "<tool_call>", "</tool_call>"):
        name = call.partition("<arg_key>")[0].strip()
        pairs = (pair.partition("</arg_key>") for pair in _between(call, "<arg_key>", "</arg_value>"))
        if re.fullmatch(NAME, name):
            yield name, {key: Untyped(value.partition("<arg_value>")[2]) for key, _, value in pairs}


def gemma_calls(text: str) -> Iterator[FoundCall]:
    """Read `<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>`, as Gemma 4 writes it."""
    for call in _between(text, "<|tool_call>call:", "<tool_call|>"):
        name, brace, rest = call.partition("{")
        pieces = (brace + rest).split(GEMMA_QUOTE)
        pieces[::2] = map(_bare_as_json, pieces[::2])
        pieces[1::2] = map(json.dumps, pieces[1::2])
        if re.fullmatch(NAME, name):
            with contextlib.suppress(ValueError, RecursionError):
                yield name, DECODER.decode("".join(pieces))


def _bare_as_json(text: str) -> str:
    """Return what Gemma writes between two strings as JSON. Its keys have no quotes, and its null may be Python's."""
    text = re.sub(r"\bNone(?=[,\]}])", "null", text)
    return BARE_KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", text)


def python_calls(text: str) -> Iterator[FoundCall]:
    """Read `name(key='value')` between two tags, in a list or a line each, as LFM2 and OLMo do. Nothing is run."""
    source = text.partition(">")[2]
    source = source[: source.rfind(")") + 1].strip()
    try:
        lines = _parse(source + "]" * source.startswith("["), "exec").body
        values = [line.value if isinstance(line, ast.Expr) else line for line in lines]
        nodes = [node for value in values for node in (value.elts if isinstance(value, ast.List) else [value])]
        calls = [_python_call(node) for node in nodes]
    except MALFORMED:
        return
    yield from calls


def python_value(text: str) -> Any:
    """Read a Python literal that JSON can hold. Nothing is run."""
    return _literal(_parse(text, "eval"))


def _parse(source: str, mode: str) -> Any:
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # about escapes in the model's strings
        return ast.parse(source, mode=mode)


def _literal(node: ast.AST) -> Any:
    return DECODER.decode(json.dumps(ast.literal_eval(_JsonWords().visit(node))))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_WORDS[node.id]) if node.id in JSON_WORDS else node


def _python_call(node: ast.AST) -> FoundCall:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("not a call with named arguments")
    return ast.unparse(node.func), {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords}


def _objects(text: str, start: re.Pattern[str]) -> Iterator[tuple[re.Match[str], dict[str, Any]]]:
    """Yield each JSON object whose opening brace is the last one in a match of `start`, with that match."""
    place = 0
    malformed = 0
    while malformed < MAX_MALFORMED and (match := start.search(text, place)):
        brace = text.rindex("{", match.start(), match.end())
        try:
            value, place = DECODER.raw_decode(text, brace)
        except (ValueError, RecursionError):
            malformed += 1
            place = brace + 1
        else:
            yield match, value


def _between(text: str, opening: str, closing: str) -> Iterator[str]:
    """Yield the text between each opening tag and the next closing one."""
    place = 0
    while (start := text.find(opening, place)) >= 0 and (end := text.find(closing, start + len(opening))) >= 0:
        yield text[start + len(opening) : end]
        place = end + len(closing)
