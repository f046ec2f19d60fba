"""A message's content: text, and media that are given in it or in the row's columns."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from treadle.data.messages.literals import structured
from treadle.data.rows import TRANSFORM_ADVICE, BadRow, Row, brief
from treadle.runtime.terminal import printable

MEDIA_MARKER = (
    "\ufdd0"  # in a message's text, the place of an image, video or sound. Unicode keeps it free for such use
)
KINDS = ("image", "video", "audio")
MEDIA = {column: kind for kind in KINDS for column in (f"{kind}s", kind)}
PART_KINDS = {spelling: kind for kind in KINDS for spelling in (kind, f"{kind}_url", f"input_{kind}")}
# Each of these says how much of a message is learned, so they must agree.
SAME_WEIGHTS = ("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training", "trainable")
WEIGHT_KEYS = (*SAME_WEIGHTS, "masked", "loss_scale")
DETAIL_KEYS = ("train_detail", "training_detail")
# An unknown key with one of these words in its name probably says what to train.
WEIGHT_WORDS = frozenset({"loss", "mask", "masks", "masked", "train", "trainable", "weight", "weights"})
BY_LETTERS = {key.replace("_", ""): key for key in (*WEIGHT_KEYS, *DETAIL_KEYS)}
WORD_BREAK = re.compile(r"[\s.-]+|(?<=[a-z])(?=[A-Z])")
WeightedRange = tuple[int, int, float]  # the start, end and weight of characters that have a weight of their own


@dataclass(frozen=True, slots=True)
class MediaReference:
    """An image, video or sound as a row gives it, before it is loaded."""

    kind: str
    value: Any  # a path, URL or bytes, or a list of frames. None stands for the next one in the row's columns


@dataclass
class Content:
    """A message's content, with its parts sorted by type."""

    text: str = ""
    media: list[MediaReference] = field(default_factory=list)
    ranges: list[WeightedRange] = field(default_factory=list)
    reasoning: str = ""
    calls: list[str] = field(default_factory=list)
    other_weights: list[float | None] = field(default_factory=list)  # of its reasoning and its calls


def first(item: dict[str, Any], *keys: str) -> Any:
    """Return the value of the first of the keys that is there and not null."""
    for key in keys:
        if item.get(key) is not None:
            return item[key]
    return None


def text_of(value: Any, what: str) -> str:
    """Return the value if it is text. `what` names it in the error."""
    if not isinstance(value, str):
        raise BadRow(f"{what} is missing" if value is None else f"{what} should be text, not {brief(value)}")
    return value


def weight_of(item: dict[str, Any], usual: float = 1) -> float | None:
    """Return the weight that a message or a part gives itself, or None. A `loss_scale` alone multiplies `usual`."""
    given = weight_keys(item)
    for key, value in given.items():
        if key not in WEIGHT_KEYS:
            raise BadRow(
                f"its key {brief(key)} seems to say what is trained, and is not known. If it is a weight, set "
                f"keys: {{weight: {printable(key)}}} beside the path in data.train; if not, "
                "remove it in a data.transform"
            )
        check_weight(key, value)
    scale = given.pop("loss_scale", None)
    if "masked" in given:  # torchtune's
        given["masked"] = not given["masked"]
    if len(set(given.values())) > 1:
        raise BadRow(f"{' and '.join(given)} disagree; keep one of them")
    if not given and scale is None:
        return None
    weight = float(next(iter(given.values()), usual)) * (1 if scale is None else scale)
    check_weight("its weight times its loss_scale", weight)
    return weight


def check_weight(key: str, value: Any) -> None:
    # Weights are kept in fp32, where a smaller one would become 0 and a larger one infinite.
    if not isinstance(value, int | float) or not (value == 0 or 1e-30 <= value <= 1e30):
        raise BadRow(f"{key} should be true, false, 0 or a number from 1e-30 to 1e30, not {brief(value)}")


def weight_keys(item: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a message or a part that say what is trained, or seem to, with their values."""
    return {usual_key(key): value for key, value in item.items() if value is not None and _is_about_training(key)}


@functools.lru_cache(256)
def usual_key(key: str) -> str:
    """Return a key in snake case. An unknown one about training keeps its spelling, by which it is refused."""
    name = _snake_case(key)
    return key if _is_about_training(key) and name not in WEIGHT_KEYS else name


def _snake_case(key: str) -> str:
    name = WORD_BREAK.sub("_", key.strip()).lower()
    return BY_LETTERS.get(name.replace("_", ""), name)


@functools.lru_cache(256)
def _is_about_training(key: str) -> bool:
    name = _snake_case(key)
    return name in WEIGHT_KEYS or (name not in DETAIL_KEYS and not WEIGHT_WORDS.isdisjoint(name.split("_")))


def read_content(value: Any, details: Any = None) -> Content:
    """Read a message's content, which is text or a list of parts. `details` are axolotl's weights by offset."""
    content = Content("" if isinstance(value, list) else text_of(value, "content"))
    parts = value if isinstance(value, list) else []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str):
            raise BadRow(f"a content part should be an object with type and text, not {brief(part)}")
        if kind in PART_KINDS:
            content.text += MEDIA_MARKER
            content.media.append(MediaReference(PART_KINDS[kind], _source(part, kind)))
            continue
        if kind not in ("text", "input_text", "output_text", "reasoning", "tool_call"):
            raise BadRow(f"has a part of type {brief(kind)}; use text, image, video or audio; {TRANSFORM_ADVICE}")
        text = text_of(first(part, "text", "value", "content"), "a part's text")
        if kind in ("reasoning", "tool_call"):
            content.other_weights.append(weight_of(part))
        if kind == "reasoning":
            content.reasoning += text
        elif kind == "tool_call":
            content.calls.append(text)
        else:
            if (weight := weight_of(part)) is not None:
                content.ranges.append((len(content.text), len(content.text) + len(text), weight))
            content.text += text
    if details:
        details = details if isinstance(details, list) else [{}]  # which is then refused
        content.ranges += [_weighted_range(detail, len(content.text)) for detail in details]
    return content


def _weighted_range(detail: Any, length: int) -> WeightedRange:
    """Read one of axolotl's weights by offset, for a text of `length` characters. Its end is inclusive."""
    offsets = detail if isinstance(detail, dict) else {}
    start = offsets.get("begin_offset")
    end = offsets.get("end_offset")
    if type(start) is not int or type(end) is not int or not 0 <= start <= min(end, length - 1):
        raise BadRow(f"{brief(detail)} should have a begin_offset and an end_offset inside the text, and train")
    return start, min(end + 1, length), weight_of(offsets) or 0.0


def _source(part: dict[str, Any], spelling: str) -> Any:
    """Return the path, URL or data that a media part holds, or None if it is a bare placeholder."""
    value = first(part, spelling, PART_KINDS[spelling], "url", "path", "value")
    if isinstance(value, dict) and first(value, "url", "data") is not None:
        part = {"base64": value.get("data")}
        value = value.get("url")
    if value is None and (encoded := part.get("base64")) is not None:
        return encoded if text_of(encoded, "base64").startswith("data:") else f"data:;base64,{encoded}"
    return value


def media_in(row: Row, column: str) -> list[Any]:
    """Return the entries of a column of media. One value stands for a list of one."""
    value = row.get(column)
    if isinstance(value, str) and value.startswith(("[", "{")) and value.endswith(("]", "}")):
        value = structured(value, column)
    if value in (None, ""):
        return []
    return list(value) if isinstance(value, list) else [value]


class MediaQueue:
    """The media in a row's columns, which its placeholders and bare parts take in turn."""

    def __init__(self, row: Row) -> None:
        self.left: dict[str, list[Any]] = {}
        for column, kind in MEDIA.items():
            if kind not in self.left and (values := media_in(row, column)):
                self.left[kind] = values
        self.counts = {kind: len(values) for kind, values in self.left.items()}
        self.requested = dict.fromkeys(KINDS, 0)
        self.tags = re.compile("|".join([MEDIA_MARKER, *(f"<{kind}>" for kind in self.left)]))

    def fill(self, text: str, parts: tuple[MediaReference, ...]) -> tuple[str, tuple[MediaReference, ...]]:
        """Return a message's text and media. A tag is ordinary text unless the row has a column for it."""
        own_media = iter(parts)
        media = []
        for tag in self.tags.findall(text):
            given = next(own_media, None) if tag == MEDIA_MARKER else MediaReference(tag[1:-1], None)
            if given is None:
                raise BadRow("holds U+FDD0, which is not a character, beside media; remove it")
            if given.value is None:
                self.requested[given.kind] += 1
                remaining = self.left.get(given.kind)
                given = MediaReference(given.kind, remaining.pop(0) if remaining else None)
            media.append(given)
        return self.tags.sub(MEDIA_MARKER, text), tuple(media)

    def check(self) -> None:
        """Refuse a row whose placeholders and media differ in number."""
        for kind, requested in self.requested.items():
            count = self.counts.get(kind, 0)
            if requested != count:
                raise BadRow(
                    f"the messages have {requested} <{kind}> placeholders, but the row has {count} {kind}s; "
                    f"write one <{kind}> for each, or none to put them all in front"
                )
