"""Media through the model's own processor, each by itself: so no setting of one reaches another."""

import functools
import json
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle import hub
from treadle.data.media import decoders
from treadle.data.media.decoders import MediaStore, digest_of
from treadle.data.messages.parts import KINDS, Given
from treadle.data.messages.passage import Passage, Span, any_of
from treadle.data.rows import BadRow, printable
from treadle.data.sample import Media
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import require

# The processor's parts, with the files that hold their settings in older folders.
PARTS = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
}
FILES = ("processor_config.json", *dict.fromkeys(PARTS.values()))
TAKEN_BY = dict(zip(KINDS, PARTS, strict=True))
# A processor that gives one of these has a model that attends to its images in a way of its own.
OWN_ATTENTION = {"token_type_ids", "cross_attention_mask"}


@dataclass(frozen=True)
class Processed:
    ids: NDArray[np.int64]  # what the placeholder becomes
    span: slice  # of those, from the first special token to the last. Text around that may merge with its neighbours
    slots: NDArray[np.bool_]  # of those, the ones that the towers fill
    inputs: dict[str, Any]  # arrays for the model's forward pass


@dataclass(frozen=True)
class _Measured:
    media: Media
    text: str
    ids: NDArray[np.int64]  # of its span


@dataclass(frozen=True)
class Expanded:
    """A passage with its placeholders written out."""

    passage: Passage
    measured: tuple[_Measured, ...] = ()

    @property
    def longest_media(self) -> int:
        """The most tokens that one of its images or clips has."""
        return max((len(one.ids) for one in self.measured), default=0)

    def placed(self, ids: ArrayLike, whole: bool = True) -> tuple[Media, ...]:
        """Return its media, at their places among its tokens. Unless those are `whole`, later media may be missing."""
        tokens = np.asarray(ids)
        found: list[Media] = []
        for one in self.measured:
            after = found[-1].end if found else 0
            starts = after + np.flatnonzero(tokens[after:] == one.ids[0])
            start = next((int(at) for at in starts if np.array_equal(tokens[at : at + len(one.ids)], one.ids)), None)
            if start is None and not whole:
                break
            if start is None:
                raise BadRow(f"the tokens of its {one.media.kind} change with the text around them")
            found.append(replace(one.media, start=start))
        return tuple(found)


@dataclass(frozen=True)
class Processor:
    """The stock one is loaded only once a row has media."""

    folder: Path
    trust_remote_code: bool
    media_store: MediaStore
    shows: Callable[[str], str] | None  # the chat template's text for a message with one medium of a kind

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("stock", "marks")}

    @functools.cached_property
    def stock(self) -> Any:
        if not any((self.folder / name).is_file() for name in FILES):
            raise BadRow("has media, but the model has no processor for any")
        require("pillow", "data.train, with its media,", "PIL")
        changes = self.media_store.settings.processor
        stock = hub.read_processor(self.folder, self.trust_remote_code, changes)
        plain = hub.read_processor(self.folder, self.trust_remote_code, {}) if changes else stock
        for name in changes:
            if not any(hasattr(part, name) for part in (plain, *(getattr(plain, part, None) for part in PARTS))):
                raise InputError(f"media.processor.{name}: the model's processor has no such setting")
        return stock

    @functools.cached_property
    def marks(self) -> dict[str, str]:
        """What the template writes for each kind that the model takes: its token, and the special ones around it."""
        special = any_of(self.stock.tokenizer.get_added_vocab()).pattern
        marks = {}
        for kind, part in TAKEN_BY.items():
            if self.shows and (token := getattr(self.stock, f"{kind}_token", None)) and hasattr(self.stock, part):
                tokens = any_of([str(token), getattr(self.stock, "boi_token", str(token))]).pattern
                between = self.shows(kind).partition("Probe")[2].partition("Probe")[0] or self.shows(kind)
                if found := re.search(f"(?:{special})*(?:{tokens})(?:{special})*", between):
                    marks[kind] = found[0]
        return marks

    def check(self, media: Sequence[Given]) -> None:
        """Before the template sees them, whose complaint would say less."""
        if odd := next((given.kind for given in media if given.kind not in self.marks), None):
            raise BadRow(f"has {odd}, and the model with its chat template takes {' and '.join(self.marks) or 'text'}")

    def expand(self, passage: Passage, folder: str, looked: list[str]) -> Expanded:
        if not passage.media:
            return Expanded(passage)
        waiting = {mark: deque(g for g in passage.media if g.kind == kind) for kind, mark in self.marks.items()}
        for kind, mark in self.marks.items():
            token = str(getattr(self.stock, f"{kind}_token"))
            if passage.text.count(mark) != len(waiting[mark]) or passage.text.count(token) > len(waiting[mark]):
                raise BadRow(f"has {len(waiting[mark])} {kind}s, but its text has {passage.text.count(token)} {token}")
        text = passage.text
        measured = []
        pieces = []
        places = []
        growth = [0]  # of the text, before each placeholder and after the last
        done = 0
        for match in any_of(waiting).finditer(text):
            measured.append(self._measure(waiting[match[0]].popleft(), folder, looked))
            pieces += [text[done : match.start()], measured[-1].text]
            places.append(match.start())
            growth.append(growth[-1] + len(measured[-1].text) - len(match[0]))
            done = match.end()

        def moved(character: int) -> int:
            return character + growth[bisect_left(places, character)]

        spans = tuple(Span(moved(span.start), moved(span.end), span.weight) for span in passage.spans)
        turns = tuple((index, moved(end)) for index, end in passage.turns)
        return Expanded(Passage("".join([*pieces, text[done:]]), spans, turns=turns), tuple(measured))

    def _measure(self, given: Given, folder: str, looked: list[str]) -> _Measured:
        frames = given.value if given.kind == "video" and isinstance(given.value, list) and given.value else None
        # A single frame is listed twice, as it is used, which tells it from a video's file.
        values = [given.value] if frames is None else frames * 2 if len(frames) == 1 else frames
        files = tuple(self.media_store.locate(value, folder, looked) for value in values)
        done = self._process(given.kind, files)
        text = self.stock.tokenizer.decode(done.ids, clean_up_tokenization_spaces=False)
        ids = done.ids[done.span]
        return _Measured(Media(given.kind, files, digest_of(files), len(ids)), text, ids)

    def load(self, media: Media) -> Processed:
        try:
            if digest_of(media.files) != media.digest:
                raise BadRow(f"{printable(media.files[0])} has changed since the rows were read")
            return self._process(media.kind, media.files)
        except BadRow as problem:
            raise InputError(str(problem)) from None

    def _process(self, kind: str, files: tuple[str, ...]) -> Processed:
        given = self._decoded(kind, files)
        stock = self.stock
        try:
            inputs = dict(stock(text=[self.marks[kind]], **given, add_special_tokens=False, return_tensors="pt"))
        except (ValueError, TypeError, RuntimeError) as error:
            raise BadRow(f"the model's processor refuses {printable(files[0])}: {first_line(error)}") from None
        if OWN_ATTENTION & inputs.keys():
            raise InputError("model.name: this model attends to its images in a way of its own; train it on text only")
        inputs = {name: value.numpy() for name, value in inputs.items() if hasattr(value, "numpy")}
        if "feature_attention_mask" in inputs:  # it is padded to minutes
            used = int(inputs["feature_attention_mask"].sum())
            inputs |= {name: inputs[name][..., :used].copy() for name in ("input_features", "feature_attention_mask")}
        ids = inputs.pop("input_ids")[0]
        known = stock.tokenizer.get_added_vocab()
        special = np.flatnonzero(np.isin(ids, list(known.values())))
        slots = np.isin(ids, [known.get(str(getattr(stock, f"{kind}_token", None)), -1) for kind in KINDS])
        if not slots.any():
            raise BadRow(f"{printable(files[0])} is too small to give the model a token")
        return Processed(ids, slice(special[0], special[-1] + 1), slots, inputs)

    def _decoded(self, kind: str, files: tuple[str, ...]) -> dict[str, Any]:
        settings = self.media_store.settings
        hearing = getattr(self.stock, "feature_extractor", None)
        if kind == "image":
            return {"images": [[decoders.picture(files[0], settings.max_pixels)]]}
        require("av", f"data.train, with its {kind},")
        heard = None
        if hearing and len(files) == 1 and (kind == "audio" or settings.video_sound):
            longest = min(settings.max_seconds, getattr(hearing, "chunk_length", settings.max_seconds))
            heard = decoders.sound(files[0], hearing.sampling_rate, longest)
        if kind == "audio":
            if heard is None:
                raise BadRow(f"{printable(files[0])} has no sound")
            return {"audio": [heard]}
        require("torchvision", "The model's video processor")
        clip = decoders.clip(files[0], settings) if len(files) == 1 else decoders.clip_of_frames(files, settings)
        # As if it had a frame for each millisecond, since a processor finds times from numbers and a rate.
        ticks = [round(1000 * time) for time in clip.times]
        total = round(1000 * clip.duration)
        metadata = {"fps": 1000, "total_num_frames": total, "frames_indices": ticks, "duration": total / 1000}
        options = {"video_metadata": [metadata], "do_sample_frames": False, "fps": 1000 * len(ticks) / total}
        sound = {} if heard is None else {"audio": [heard], **_with_sound(self.stock)}
        return {"videos": [clip.frames], "input_data_format": "channels_last", **options, **sound}

    def save(self, out: Path) -> None:
        """The source's files, with the recipe's changes, and the limits for `treadle generate`."""
        files = {name: json.loads(path.read_bytes()) for name in FILES if (path := self.folder / name).is_file()}
        whole = files.get(FILES[0], {})
        changes = self.media_store.settings.processor if files else {}
        for name, value in changes.items():
            homes = {part: whole.get(part, files.get(file)) for part, file in PARTS.items()}
            for home in [whole] if name in whole else []:
                home[name] = value
            for part, home in homes.items():
                if home is not None and hasattr(getattr(self.stock, part, None), name):
                    home[name] = value
        if files:
            files[hub.MEDIA] = self.media_store.settings.model_dump(mode="json", exclude={"dir", "processor"})
        for name, settings in files.items():
            (out / name).write_text(json.dumps(settings, indent=2) + "\n")


def _with_sound(stock: Any) -> dict[str, Any]:
    """How a processor is told that the sound is the video's. transformers has renamed it."""
    if hasattr(stock, "load_audio_from_video"):
        return {"load_audio_from_video": True, "audio_from_video_indices": [0]}
    return {"use_audio_in_video": True}
