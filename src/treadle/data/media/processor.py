"""Runs images, video and audio through the model's own processor.

Each is processed alone, so that its result never depends on the others in its row or batch.
"""

import functools
import inspect
import json
import math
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
from treadle.data.media.support import TOKEN_TYPES, MediaSupport
from treadle.data.media.voxtral import VoxtralClips
from treadle.data.messages.parts import KINDS, MediaReference
from treadle.data.messages.passage import Passage, Span, any_of
from treadle.data.rows import BadRow
from treadle.data.sample import Media
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import require
from treadle.runtime.terminal import printable

# The processor's components, each with the file that holds its settings in older model folders.
PARTS = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
}
FILES = ("processor_config.json", *dict.fromkeys(PARTS.values()))
PART_FOR_KIND = dict(zip(KINDS, PARTS, strict=True))  # the component that takes each kind of media


@dataclass(frozen=True)
class ProcessedMedia:
    """What the model's processor makes of one image or clip."""

    ids: NDArray[np.int64]  # the tokens that its placeholder expands to
    span: slice  # `ids` from the first special token to the last. Text outside that may merge with its neighbours
    slots: NDArray[np.bool_]  # which of `ids` get their embeddings from the vision or audio tower
    inputs: dict[str, Any]  # arrays for the model's forward pass

    @property
    def visual_runs(self) -> tuple[tuple[int, int], ...]:
        """Each unbroken run of an image's, a crop's or a frame's tokens, as `Media.two_way` has them."""
        types = next(self.inputs[name][0, self.span] for name in TOKEN_TYPES if name in self.inputs)
        edges = np.flatnonzero(np.diff(np.isin(types, (1, 2)), prepend=False, append=False)).tolist()
        return tuple(zip(edges[::2], edges[1::2], strict=True))


@dataclass(frozen=True)
class _Measured:
    """One image or clip, with the text and the tokens that its placeholder expands to."""

    media: Media
    text: str
    ids: NDArray[np.int64]  # only those of `ProcessedMedia.span`


@dataclass(frozen=True)
class ExpandedPassage:
    """A passage in which each media placeholder has been expanded to all its tokens."""

    passage: Passage
    measured: tuple[_Measured, ...] = ()

    @property
    def longest_media(self) -> int:
        """The most tokens that one of its images or clips has."""
        return max((len(item.ids) for item in self.measured), default=0)

    def placed(self, ids: ArrayLike, whole: bool = True) -> tuple[Media, ...]:
        """Return its media at their indices among its tokens `ids`.

        Unless those are `whole`, later media may be cut.
        """
        tokens = np.asarray(ids)
        found: list[Media] = []
        for item in self.measured:
            after = found[-1].end if found else 0
            starts = after + np.flatnonzero(tokens[after:] == item.ids[0])
            start = next((int(at) for at in starts if np.array_equal(tokens[at : at + len(item.ids)], item.ids)), None)
            if start is None and not whole:
                break
            if start is None:
                raise BadRow(f"the tokens of its {item.media.kind} change with the text around them")
            found.append(replace(item.media, start=start))
        return tuple(found)


@dataclass(frozen=True)
class MediaProcessor:
    """A wrapper of the model's transformers processor, which is loaded only once a row has media."""

    folder: Path
    trust_remote_code: bool
    media_store: MediaStore
    support: MediaSupport
    shows: Callable[[str | None], str] | None  # renders a message with one image or clip of a kind, or with none

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("stock", "placeholders", "_markup")}

    @functools.cached_property
    def stock(self) -> Any:
        """The transformers processor, with the recipe's `media.processor` settings."""
        if not any((self.folder / name).is_file() for name in FILES):
            raise BadRow("has media, but the model has no processor for any")
        require("pillow", "data.train, with its media,", "PIL")
        changes = self.media_store.settings.processor
        stock = hub.read_processor(self.folder, self.trust_remote_code, changes)
        plain = hub.read_processor(self.folder, self.trust_remote_code, {}) if changes else stock
        for name in changes:
            if not any(hasattr(part, name) for part in (plain, *(getattr(plain, part, None) for part in PARTS))):
                raise InputError(f"media.processor.{name}: the model's processor has no such setting")
        return (
            VoxtralClips.of(stock, self.support.audio_config) if type(stock).__name__ == "VoxtralProcessor" else stock
        )

    @property
    def _call_settings(self) -> dict[str, Any]:
        """The `media.processor` settings that each call must repeat, since the processor's class overrides saved ones.

        Gemma 3's `do_pan_and_scan` and InternVL's `crop_to_patches` are such.
        """
        changes = self.media_store.settings.processor
        if not changes:
            return {}
        older_defaults = getattr(getattr(self.stock, "valid_processor_kwargs", None), "_defaults", {})
        defaults = getattr(self.stock, "images_kwargs", {}) | older_defaults.get("images_kwargs", {})
        return {name: value for name, value in changes.items() if name in defaults}

    @functools.cached_property
    def _markup(self) -> dict[str, int]:
        """The added tokens with their ids, but for Gemma's runs of whitespace, which merge with their neighbours."""
        added = self.stock.tokenizer.get_added_vocab()
        return {text: token for text, token in added.items() if text.replace("▁", " ").strip()}

    @functools.cached_property
    def placeholders(self) -> dict[str, str]:
        """The placeholder of each kind that the model takes: its token, with the special tokens around it."""
        stock = self.stock
        if not self.shows:
            return {}
        text_only = self.shows(None)
        special = any_of(text for text in self._markup if text not in text_only).pattern
        placeholders = {}
        for kind in self.support.kinds:
            token = getattr(stock, f"{kind}_token", None)
            if token and hasattr(stock, PART_FOR_KIND[kind]):
                tokens = any_of([str(token), getattr(stock, "boi_token", str(token))]).pattern
                if found := re.search(f"(?:{special})*(?:{tokens})(?:{special})*", self.shows(kind)):
                    placeholders[kind] = found[0]
        return placeholders

    def check(self, media: Sequence[MediaReference]) -> None:
        """Raise BadRow if the model does not take these media. The template's own error would say less."""
        if kind := next((given.kind for given in media if given.kind not in self.placeholders), None):
            raise BadRow(
                f"has {kind}, and the model with its chat template takes {' and '.join(self.placeholders) or 'text'}"
            )

    def expand(self, passage: Passage, folder: str, looked: list[str]) -> ExpandedPassage:
        """Expand each placeholder to its tokens' text, and move the passage's spans to match.

        `folder` and `looked` are as for `MediaStore.locate`.
        """
        if not passage.media:
            return ExpandedPassage(passage)
        waiting = {
            placeholder: deque(g for g in passage.media if g.kind == kind)
            for kind, placeholder in self.placeholders.items()
        }
        for kind, placeholder in self.placeholders.items():
            token = str(getattr(self.stock, f"{kind}_token"))
            if passage.text.count(placeholder) != len(waiting[placeholder]) or passage.text.count(token) > len(
                waiting[placeholder]
            ):
                raise BadRow(
                    f"has {len(waiting[placeholder])} {kind}s, but its text has {passage.text.count(token)} {token}"
                )
        text = passage.text
        measured = []
        pieces = []
        offsets = []
        growth = [0]  # characters added before each placeholder, and after the last
        copied = 0
        for match in any_of(waiting).finditer(text):
            measured.append(self._measure(waiting[match[0]].popleft(), folder, looked))
            pieces += [text[copied : match.start()], measured[-1].text]
            offsets.append(match.start())
            growth.append(growth[-1] + len(measured[-1].text) - len(match[0]))
            copied = match.end()

        def moved(character: int) -> int:
            return character + growth[bisect_left(offsets, character)]

        spans = tuple(Span(moved(span.start), moved(span.end), span.weight) for span in passage.spans)
        turns = tuple((index, moved(end)) for index, end in passage.turns)
        return ExpandedPassage(Passage("".join([*pieces, text[copied:]]), spans, turns=turns), tuple(measured))

    def _measure(self, given: MediaReference, folder: str, looked: list[str]) -> _Measured:
        """Locate and process one image or clip, to find how many tokens it takes."""
        values = [given.value]
        if given.kind == "video" and isinstance(given.value, list) and given.value:
            # A single frame is listed twice. It is used twice anyway, and two files tell it from a video file.
            values = given.value * 2 if len(given.value) == 1 else given.value
        files = tuple(self.media_store.locate(value, folder, looked) for value in values)
        processed = self._process(given.kind, files)
        text = self.stock.tokenizer.decode(processed.ids, clean_up_tokenization_spaces=False)
        ids = processed.ids[processed.span]
        two_way = processed.visual_runs if self.support.two_way else ()
        return _Measured(Media(given.kind, files, digest_of(files), len(ids), two_way=two_way), text, ids)

    def load(self, media: Media) -> ProcessedMedia:
        """Decode and process an image or clip for a forward pass. Raise InputError if its file has changed."""
        try:
            if digest_of(media.files) != media.digest:
                raise BadRow(f"{printable(media.files[0])} has changed since the rows were read")
            return self._process(media.kind, media.files)
        except BadRow as problem:
            raise InputError(str(problem)) from None

    def _process(self, kind: str, files: tuple[str, ...]) -> ProcessedMedia:
        """Decode one image or clip, and run the processor on it with only its placeholder as the text."""
        arguments = self._decode(kind, files)
        stock = self.stock
        text = self.placeholders[kind]
        if kind == "video" and "audio" in arguments and not self.support.interleaves_sound:
            text += self.placeholders["audio"]
        try:
            inputs = dict(stock(text=[text], **arguments, add_special_tokens=False, return_tensors="pt"))
        except (ValueError, TypeError, RuntimeError) as error:
            raise BadRow(f"the model's processor refuses {printable(files[0])}: {first_line(error)}") from None
        if not self.support.reproduces_attention(set(inputs)):
            raise InputError("model.name: this model attends to its images in a way of its own; train it on text only")
        inputs = {name: _as_array(value) for name, value in inputs.items() if hasattr(value, "numpy")}
        if "feature_attention_mask" in inputs:  # audio features are padded to minutes, so cut the padding
            used = int(inputs["feature_attention_mask"].sum())
            inputs |= {name: inputs[name][..., :used].copy() for name in ("input_features", "feature_attention_mask")}
        ids = inputs.pop("input_ids")[0]
        special = np.flatnonzero(np.isin(ids, list(self._markup.values())))
        slots = np.isin(ids, self.support.placeholder_ids)
        if slots.sum() < self.support.fewest_tokens:
            raise BadRow(f"{printable(files[0])} is too small for the model")
        return ProcessedMedia(ids, slice(special[0], special[-1] + 1), slots, inputs)

    def _decode(self, kind: str, files: tuple[str, ...]) -> dict[str, Any]:
        """Decode an image or clip, and return it as keyword arguments for the processor."""
        settings = self.media_store.settings
        if kind == "image":
            return {"images": [[decoders.decode_image(files[0], settings.max_pixels)]], **self._call_settings}
        require("av", f"data.train, with its {kind},")
        waveform = None
        if "audio" in self.placeholders and len(files) == 1 and (kind == "audio" or settings.video_sound):
            longest = min(settings.max_seconds, _longest_sound(self.stock))
            try:
                waveform = decoders.decode_audio(files[0], self.stock.feature_extractor.sampling_rate, longest)
            except BadRow as problem:
                advice = "; if its sound is at fault, set media.video_sound: false" if kind == "video" else ""
                raise BadRow(f"{problem}{advice}") from None
        if kind == "audio":
            if waveform is None:
                raise BadRow(f"{printable(files[0])} has no sound")
            return {"audio": [waveform]}
        require("torchvision", "The model's video processor")
        clip = (
            decoders.decode_video(files[0], settings)
            if len(files) == 1
            else decoders.video_from_frames(files, settings)
        )
        # A processor computes times from frame numbers and a rate, so pretend that there is a frame for each
        # millisecond.
        ticks = [round(1000 * time) for time in clip.times]
        total = round(1000 * clip.duration)
        metadata = {"fps": 1000, "total_num_frames": total, "frames_indices": ticks, "duration": total / 1000}
        options = {"video_metadata": [metadata], "do_sample_frames": False, "fps": 1000 * len(ticks) / total}
        audio: dict[str, Any] = {} if waveform is None else {"audio": [waveform]}
        if audio and self.support.interleaves_sound:
            audio |= _audio_from_video_options(self.stock)
        return {"videos": [clip.frames], "input_data_format": "channels_last", **options, **audio}

    def save(self, out: Path) -> None:
        """Write the processor's files with the recipe's changes, and the media limits for `treadle generate`."""
        files = {name: json.loads(path.read_bytes()) for name in FILES if (path := self.folder / name).is_file()}
        config = files.get(FILES[0], {})
        changes = self.media_store.settings.processor if files else {}
        for name, value in changes.items():
            if name in config:
                config[name] = value
            for part, file in PARTS.items():
                part_config = config.get(part, files.get(file))
                if part_config is not None and hasattr(getattr(self.stock, part, None), name):
                    part_config[name] = value
        if files:
            files[hub.MEDIA] = self.media_store.settings.model_dump(mode="json", exclude={"dir", "processor"})
            if self._call_settings:
                files[hub.MEDIA]["processor"] = self._call_settings
        for name, settings in files.items():
            (out / name).write_text(json.dumps(settings, indent=2) + "\n")


def _as_array(tensor: Any) -> NDArray[Any]:
    """Return a tensor as an array. Llama 4's pixels are in bf16, which NumPy lacks."""
    return np.asarray(tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor)


def _longest_sound(stock: Any) -> float:
    """Return the seconds after which the processor would silently cut a sound."""
    if isinstance(stock, VoxtralClips):
        return math.inf
    extractor = stock.feature_extractor
    limit = inspect.signature(extractor).parameters.get("max_length")
    if limit and isinstance(limit.default, int):
        return float(limit.default / extractor.sampling_rate)
    return getattr(extractor, "chunk_length", math.inf)


def _audio_from_video_options(stock: Any) -> dict[str, Any]:
    """Return the arguments that tell a processor that the audio is the video's. Their names differ by version."""
    if hasattr(stock, "load_audio_from_video"):
        return {"load_audio_from_video": True, "audio_from_video_indices": [0]}
    return {"use_audio_in_video": True}
