"""Parses the YAML and JSON of recipes and overrides, within limits, and with errors that say where the fault is."""

import json
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from treadle.runtime.errors import InputError, first_line

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000  # a few YAML aliases can stand for billions of values
EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?")  # as JSON writes one
FREE_FORM = ("config", "args", "template_args", "processor")  # the mappings whose values have no declared type
NOT_TEXT = "not UTF-8 text; save it as UTF-8"


class _Exponent(str):
    """A bare `1e-5`, which YAML 1.1 reads as text. The key's type decides which it is: it may also be a name."""

    __slots__ = ()


def _refuse(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """A YAML loader that enforces the limits and refuses a repeated key. `010`, `1:30` and dates stay text."""

    depth = 0
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self.depth += 1
        aliased = self.anchors.get(event.anchor) if isinstance(event, yaml.AliasEvent) else None
        if aliased and not aliased.end_mark:
            _refuse(f"aliases expand for ever: *{event.anchor} is inside itself", event.start_mark)
        self.count(aliased, self.depth, event.start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def count(self, node: yaml.Node | None, depth: int, mark: Any) -> None:
        """Count one value against the limits. An alias counts as all the values that it expands to."""
        self.values += 1
        if depth > MAX_DEPTH:
            _refuse(f"nested more than {MAX_DEPTH} levels deep", mark)
        if self.values > MAX_VALUES:
            _refuse(f"more than {MAX_VALUES:,} values, counting what aliases expand to", mark)
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self.count(item, depth + 1, mark)
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                self.count(key, depth + 1, mark)
                self.count(value, depth + 1, mark)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    _refuse(f"{key.value} is given twice", key.start_mark)
                if key.value == "lora" and value.value == "":  # as null, it would quietly mean full tuning
                    _refuse("lora: is empty; write `lora: {}` for the default adapter, or remove it", key.start_mark)
                seen.add(key.value)
        return node

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if re.match(r"[-+]?0\w|.*:", node.value):
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        """Return a string. An emoji that is escaped as in JSON, as a surrogate pair, becomes one character."""
        if node.style is None and EXPONENT.fullmatch(node.value):
            return _Exponent(node.value)
        try:
            return str(self.construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            _refuse("holds half of a character, which is not text", node.start_mark)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_text)


def parse(source: str | bytes, where: str) -> Any:
    """Parse YAML. PyYAML decodes bytes as UTF-8, or as UTF-16 after a byte order mark. Errors start with `where`."""
    try:
        return yaml.load(source, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{where}{line}: {problem}{_whitespace_hint(error)}") from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:  # the last from `!!tags`
        # Either a byte could not be decoded, or there is a NUL, as in UTF-16 without a byte order mark.
        if isinstance(error, yaml.reader.ReaderError) and (error.encoding != "unicode" or error.character == 0):
            raise InputError(f"{where}: {NOT_TEXT}") from None
        raise InputError(f"{where}: not valid YAML ({first_line(error)})") from None


def _whitespace_hint(error: yaml.MarkedYAMLError) -> str:
    """Name a tab, or an unusual space as copied from a web page, which YAML may stumble over only some lines later."""
    if "'\\t'" in str(error.problem):
        return "; use spaces, not tabs"
    mark = error.problem_mark
    text = mark.buffer if mark and mark.buffer else ""
    space = re.search(r"[^\S \t\r\n]", text)
    if not space:
        return ""
    line = len(text[: space.end()].splitlines())
    return f"; line {line} has U+{ord(space[0]):04X}, not a plain space"


def _without_tabs(source: bytes, where: str) -> str:
    """Decode JSON, with spaces for its tabs, which YAML refuses. A tab inside a JSON string is an escape, and stays."""
    try:
        return source.decode(json.detect_encoding(source)).replace("\t", " ")
    except UnicodeError:
        raise InputError(f"{where}: {NOT_TEXT}") from None


def read_mapping(path: Path, otherwise: str = "should hold a mapping") -> dict[str, Any]:
    """Read a YAML or JSON file, either as YAML. `otherwise` is the error for one that does not hold a mapping."""
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(source) > MAX_BYTES:
        raise InputError(f"{path}: over {MAX_BYTES:,} bytes, too large to be a recipe")
    is_json = path.suffix.lower() == ".json"
    tree = parse(_without_tabs(source, str(path)) if is_json else source, str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path}: {otherwise}")
    return tree


def with_types(value: Any, mapping: str | None = None) -> Any:
    """Return the tree with numbers and flags read inside its free-form mappings, where no declared type reads them.

    A bare `1e-5` is a number in all of them. Quoted, `"false"` would count as true, so it is a flag in all but `args`,
    which go to the user's own code. `mapping` is the free-form mapping that holds `value`, if any.
    """
    if isinstance(value, dict):
        return {
            with_types(key): with_types(item, mapping or (key if key in FREE_FORM else None))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [with_types(item, mapping) for item in value]
    if isinstance(value, _Exponent):
        return float(value) if mapping else str(value)
    if not isinstance(value, str) or mapping in (None, "args"):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if mapping != "template_args" and NUMBER.fullmatch(value):  # a template's variable may be any text
        return json.loads(value)
    return value


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in the tree, creating the mappings on the way to it."""
    *parents, last = key.split(".")
    for depth, name in enumerate(parents):
        child = tree.get(name)
        if not isinstance(child, dict | None):
            raise InputError(f"{key}: {'.'.join(parents[: depth + 1])} has no keys inside it; override it whole")
        tree[name] = dict(child or {})  # a copy, since a YAML alias may share it
        tree = tree[name]
    tree[last] = value
