"""Images and clips in a forward pass, for any family: the stock model embeds each, and a hook puts the rows in place.

The model's own wrapper runs on one image or clip, up to its call of the decoder, whose arguments are kept. The pack
then goes through as text, and a hook on the decoder writes the rows in. So rows are placed by index and never by token
id, a rank embeds only the media in its slice of the sequence, and a shared prompt's media are embedded once.
"""

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data.media.loader import MediaLoader
from treadle.data.media.processor import ProcessedMedia
from treadle.data.media.support import KNOWN_MASKS, TOKEN_TYPES
from treadle.data.sample import Media
from treadle.models.attention import PACKED
from treadle.models.families.names import DEEPSTACK_FEATURES, DEEPSTACK_MASK
from treadle.models.patching import intercepting
from treadle.models.stock import Model, language_model_of, towers_of, wrapper_of
from treadle.runtime.errors import InputError

# The decoder arguments for media that are understood. Any other tensor would be dropped, so it is refused.
KNOWN_ARGUMENTS = (
    "inputs_embeds",
    "position_ids",
    "cache_position",
    "per_layer_inputs",  # Gemma looks them up by token id, which gives the same rows when the pack goes through as text
    DEEPSTACK_FEATURES,
    DEEPSTACK_MASK,
)
CACHE_BYTES = 1 << 30  # for the outputs of frozen towers, in the host's memory


@dataclass(frozen=True)
class _Features:
    """The towers' output for one image or clip."""

    places: Tensor  # [rows], token indices from its start, on the host
    rows: Tensor  # [rows, width]
    visual: Tensor  # [rows], on the host: which rows have DeepStack features
    deep: list[Tensor]  # [visual rows, width], for each of the first layers

    def to(self, device: torch.device) -> "_Features":
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=tensor.is_cpu)  # a copy to the host must end before it is read

        return _Features(self.places, moved(self.rows), self.visual, list(map(moved, self.deep)))


class _DecoderReached(Exception):
    """Stops the wrapper at its call of the decoder, and carries that call's arguments."""


class _Anchor(torch.autograd.Function):
    """A zero that depends on the towers' weights, so that a rank without media still reduces all their gradients."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(torch.zeros_like(weight) if weight.grad is None else None for weight in ctx.weights)


class Towers:
    """Runs a model's vision and audio towers, and feeds their output to its decoder."""

    def __init__(self, model: Model, loader: MediaLoader | None, cache: bool = False) -> None:
        """With `cache`, the outputs of towers that take no gradient are kept, since they never change."""
        self.model = model
        self.loader = loader
        self.modules = list(towers_of(model).values())
        self.caches = cache and not self._trained()
        self._cache: dict[tuple[str, str], _Features] = {}
        self._cache_bytes = 0
        if self.modules:
            self.decoder = language_model_of(model)
            self.wrapper = wrapper_of(model)
        self._rope = getattr(self.wrapper, "get_rope_index", None) if self.modules else None

    def _trained(self) -> list[Tensor]:
        return [weight for module in self.modules for weight in module.parameters() if weight.requires_grad]

    def expect(self, upcoming: Iterator[Media]) -> None:
        """Have the loader start decoding the media that will be needed next."""
        if self.loader:
            self.loader.prefetch(media for media in upcoming if self._rope or media.key not in self._cache)

    def shift(self, media: Sequence[Media]) -> float:
        """Return position minus token index for the text after these media. Only multi-axis RoPE makes them differ."""
        return sum(self._positions(one)[1] for one in media) if self._rope else 0

    @contextmanager
    def feeding(self, spots: Sequence[tuple[Media, int]], positions: Tensor, first: int = 0) -> Iterator[None]:
        """Feed media into the forward pass inside, which runs on a pack's tokens from index `first` on.

        `spots` has each image or clip, with the end of the tokens that attend to it.
        """
        if spots and not self.modules:
            raise InputError(f"model.name: {type(self.model).__name__} takes no {spots[0][0].kind}")
        trained = self._trained() if torch.is_grad_enabled() else []
        if not spots and not trained:
            yield
            return
        window = range(first, first + len(positions))
        features: dict[object, _Features] = {}
        in_window = [media for media, _ in spots if media.start < window.stop and media.end > window.start]
        for media in in_window:
            features[media.key] = features.get(media.key) or self._features(media, positions.device)
        parts = [_clipped(features[media.key], media.start - first, len(window)) for media in in_window]
        deepstack = [part for part in parts if part.deep]
        axes = None
        if spots and self._rope:
            axes = self._axes(spots, window).to(positions.device, non_blocking=True) + positions

        def feed(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embedded = kwargs["inputs_embeds"]
            rows = embedded.flatten(0, 1)
            if trained:
                rows = rows + _Anchor.apply(*trained).to(embedded)
            if parts:
                places = torch.cat([part.places for part in parts]).to(rows.device, non_blocking=True)
                rows = rows.index_copy(0, places, torch.cat([part.rows for part in parts]).to(rows.dtype))
            kwargs = kwargs | {"inputs_embeds": rows.view_as(embedded)}
            if deepstack:
                mask = torch.zeros(len(rows), dtype=torch.bool)
                mask[torch.cat([part.places[part.visual] for part in deepstack])] = True
                kwargs[DEEPSTACK_MASK] = mask.view(embedded.shape[:2]).to(rows.device, non_blocking=True)
                by_layer = zip(*(part.deep for part in deepstack), strict=True)
                kwargs[DEEPSTACK_FEATURES] = [torch.cat(layer) for layer in by_layer]
            if axes is not None:
                kwargs["position_ids"] = axes.view(3, *embedded.shape[:2])
            return args, kwargs

        two_way = [span for media in in_window for span in media.two_way_spans]
        with ExitStack() as hooks:
            hooks.enter_context(self.decoder.register_forward_pre_hook(feed, with_kwargs=True))
            if two_way and self.decoder.config._attn_implementation != PACKED:  # a pack's layout has them otherwise
                label = functools.partial(_pass_token_types, two_way)
                hooks.enter_context(self.wrapper.register_forward_pre_hook(label, with_kwargs=True))
            yield

    def _loaded(self, media: Media) -> ProcessedMedia:
        assert self.loader
        return self.loader(media)

    def _features(self, media: Media, device: torch.device) -> _Features:
        """Run the towers on one image or clip, or return their cached output."""
        if media.key in self._cache:
            return self._cache[media.key].to(device)
        processed = self._loaded(media)
        kwargs = self._decoder_arguments(processed, device)
        slots = torch.from_numpy(processed.slots)
        mask = kwargs.get(DEEPSTACK_MASK)
        visual = torch.zeros_like(slots) if mask is None else mask.flatten().cpu()
        places = slots.nonzero().squeeze(1)
        rows = kwargs["inputs_embeds"][0].index_select(0, places.to(device))
        features = _Features(
            places - processed.span.start, rows, visual[slots], list(kwargs.get(DEEPSTACK_FEATURES) or ())
        )
        if self.caches and self._cache_bytes < CACHE_BYTES:  # no eviction: LRU never hits on an epoch that is larger
            self._cache[media.key] = features.to(torch.device("cpu"))
            self._cache_bytes += sum(tensor.nbytes for tensor in (rows, *features.deep))
        return features

    def _decoder_arguments(self, processed: ProcessedMedia, device: torch.device) -> dict[str, Any]:
        """Run the wrapper on one image or clip, and return the arguments with which it calls the decoder."""
        embedding = self.model.get_input_embeddings()
        ids = torch.from_numpy(processed.ids)[None].to(device)
        inputs = {name: torch.from_numpy(value).to(device) for name, value in processed.inputs.items()}

        def stop(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _DecoderReached(kwargs)

        accepted = inspect.signature(self.wrapper.forward).parameters  # any other would be passed on to the decoder
        inputs = {name: value for name, value in inputs.items() if name in accepted}
        # transformers takes a mask of four dimensions as finished, and so builds none.
        mask = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, ids.shape[1], ids.shape[1])
        inputs["attention_mask"] = mask
        blank = torch.zeros(*ids.shape, embedding.embedding_dim, device=device)
        try:
            with intercepting(embedding, blank), self.decoder.register_forward_pre_hook(stop, with_kwargs=True):
                self.wrapper(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=False, **inputs)
        except _DecoderReached as reached:
            kwargs = reached.args[0]
            reached.__traceback__ = None
            reached.args = ()
        if kwargs.get("attention_mask") is mask or self.model.config.model_type in KNOWN_MASKS:
            del kwargs["attention_mask"]
        for name, value in kwargs.items():
            if isinstance(value, Tensor | dict | list) and name not in KNOWN_ARGUMENTS:
                raise InputError(f"model.name: its decoder takes its own {name} for media; train it on text only")
        return dict(kwargs)

    def _positions(self, media: Media) -> tuple[Tensor, float]:
        """Return position minus token index: on each RoPE axis for its own tokens, and for the tokens after it."""
        assert self._rope
        processed = self._loaded(media)
        kwargs: dict[str, Any] = {name: torch.from_numpy(value) for name, value in processed.inputs.items()}
        audio_mask = kwargs.get("feature_attention_mask")
        kwargs |= {
            "input_ids": torch.from_numpy(processed.ids)[None],
            "audio_seqlens": None if audio_mask is None else audio_mask.sum(1),
            "use_audio_in_video": audio_mask is not None and media.kind == "video",
            "second_per_grids": kwargs.get("video_second_per_grid"),
        }
        accepted = inspect.signature(self._rope).parameters
        axes = self._rope(**{name: value for name, value in kwargs.items() if name in accepted})[0][:, 0].float()
        # Text goes on from the closing token, which in some versions of transformers lies before a long video's end.
        return (axes - torch.arange(len(processed.ids)))[:, processed.span], axes[:, -1].max().item() + 1 - len(
            processed.ids
        )

    def _axes(self, spots: Sequence[tuple[Media, int]], window: range) -> Tensor:
        """Return what the media add to the positions of the tokens in `window`, as [3, tokens]."""
        shifts = torch.zeros(3, max(window.stop, *(reach for _, reach in spots)))
        for media, reach in spots:
            if media.start < window.stop and reach > window.start:
                own, later = self._positions(media)
                shifts[:, media.start : media.end] += own
                shifts[:, media.end : reach] += later
        return shifts[:, window.start : window.stop]


def _pass_token_types(
    two_way: list[range], wrapper: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Label the tokens in `two_way` as an image's, so that the wrapper's own masks let them see each other."""
    ids = kwargs["input_ids"]
    types = torch.zeros(ids.numel(), dtype=torch.int64)
    for span in two_way:
        types[span.start : span.stop] = 1
    name = next(name for name in TOKEN_TYPES if name in inspect.signature(wrapper.forward).parameters)
    return args, kwargs | {name: types.view(ids.shape).to(ids.device, non_blocking=True)}


def _clipped(features: _Features, start: int, length: int) -> _Features:
    """Return the rows that fall within `length` tokens, if their image or clip starts at index `start` of those."""
    places = features.places + start
    low, high = torch.searchsorted(places, torch.tensor([0, length])).tolist()
    deep = slice(int(features.visual[:low].sum()), int(features.visual[:high].sum()))
    return _Features(
        places[low:high], features.rows[low:high], features.visual[low:high], [layer[deep] for layer in features.deep]
    )
