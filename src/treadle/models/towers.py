"""Media in a forward pass, for any family: the stock model turns each into rows, and we put those where they belong.

The model's own wrapper runs on one medium, as far as its call of the decoder. What it would pass is kept. The pack then
goes through as text, and a hook on the decoder writes the rows in. So rows go by place and never by token id, a rank
computes only the media in its slice, and a shared prompt's are computed once.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data.media.processor import Processed
from treadle.data.sample import Media
from treadle.data.workers import Loader
from treadle.models.stock import Model, intercepting, language_model_of, parent_of, towers_of
from treadle.runtime.errors import InputError

DEEP, DEEP_MASK = "deepstack_visual_embeds", "visual_pos_masks"  # Qwen3-VL adds features after its first layers too
PASSED = ("inputs_embeds", "position_ids", "cache_position", DEEP, DEEP_MASK)
KEPT = 1 << 30  # bytes of frozen towers' results, in the host's memory


@dataclass(frozen=True)
class _Features:
    places: Tensor  # [rows], from the medium's start, on the host
    rows: Tensor  # [rows, width]
    visual: Tensor  # [rows], on the host: which have deep features
    deep: list[Tensor]  # [visual rows, width], for each of the first layers

    def to(self, device: torch.device | str) -> "_Features":
        return _Features(self.places, self.rows.to(device), self.visual, [layer.to(device) for layer in self.deep])


class _Reached(Exception):
    """The wrapper has come to the decoder, with these arguments."""


class _Anchor(torch.autograd.Function):
    """Zero, with a gradient of zero. A rank that has no media must still go backward, and reduce every gradient."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(torch.zeros_like(weight) if weight.grad is None else None for weight in ctx.weights)


class Towers:
    def __init__(self, model: Model, loader: Loader | None, remembers: bool = False) -> None:
        """With `remembers`, weights that need no gradient are taken never to change."""
        self.model = model
        self.loader = loader
        self.modules = list(towers_of(model).values())
        self.remembers = remembers and not self._trained()
        self._kept: OrderedDict[tuple[str, str], _Features] = OrderedDict()
        self._size = 0
        if self.modules:
            self.decoder = language_model_of(model)
            self.wrapper = parent_of(model, self.decoder)
        self._rope = getattr(self.wrapper, "get_rope_index", None) if self.modules else None

    def _trained(self) -> list[Tensor]:
        return [weight for module in self.modules for weight in module.parameters() if weight.requires_grad]

    def expect(self, coming: Iterator[Media]) -> None:
        if self.loader:
            self.loader.expect(media for media in coming if self._rope or media.key not in self._kept)

    def shift(self, media: Sequence[Media]) -> float:
        """How far the positions of the text after these media are from its places."""
        return sum(self._positions(one)[1] for one in media) if self._rope else 0

    @contextmanager
    def feeding(self, spots: Sequence[tuple[Media, int]], positions: Tensor, first: int = 0) -> Iterator[None]:
        """Around a forward pass on the tokens from `first` on. Each medium comes with the end of those that see it."""
        if spots and not self.modules:
            raise InputError(f"model.name: {type(self.model).__name__} takes no {spots[0][0].kind}")
        trained = self._trained() if torch.is_grad_enabled() else []
        if not spots and not trained:
            yield
            return
        window = range(first, first + len(positions))
        found = dict[object, _Features]()
        here = [media for media, _ in spots if media.start < window.stop and media.end > window.start]
        for media in here:
            found[media.key] = found.get(media.key) or self._features(media, positions.device)
        parts = [_clipped(found[media.key], media.start - first, len(window)) for media in here]
        axes = self._axes(spots, window).to(positions.device) + positions if spots and self._rope else None

        def feed(decoder: nn.Module, args: tuple[Any, ...], given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embedded = given["inputs_embeds"]
            rows = embedded.flatten(0, 1) + _Anchor.apply(*trained).to(embedded) if trained else embedded.flatten(0, 1)
            if parts:
                places = torch.cat([part.places for part in parts]).to(rows.device)
                rows = rows.index_copy(0, places, torch.cat([part.rows for part in parts]).to(rows.dtype))
            given = given | {"inputs_embeds": rows.view_as(embedded)}
            if deep := [part for part in parts if part.deep]:
                mask = torch.zeros(len(rows), dtype=torch.bool)
                mask[torch.cat([part.places[part.visual] for part in deep])] = True
                given[DEEP_MASK] = mask.view(embedded.shape[:2]).to(rows.device)
                given[DEEP] = [torch.cat(layer) for layer in zip(*(part.deep for part in deep), strict=True)]
            return args, given if axes is None else given | {"position_ids": axes.view(3, *embedded.shape[:2])}

        with self.decoder.register_forward_pre_hook(feed, with_kwargs=True):
            yield

    def _loaded(self, media: Media) -> Processed:
        assert self.loader
        return self.loader(media)

    def _features(self, media: Media, device: torch.device) -> _Features:
        if media.key in self._kept:
            return self._kept[media.key].to(device)
        done = self._loaded(media)
        embedding = self.model.get_input_embeddings()
        ids = torch.from_numpy(done.ids)[None].to(device)
        slots = torch.from_numpy(done.slots)
        inputs = {name: torch.from_numpy(value).to(device) for name, value in done.inputs.items()}

        def stop(decoder: nn.Module, args: tuple[Any, ...], given: dict[str, Any]) -> None:
            raise _Reached(given)

        known = inspect.signature(self.wrapper.forward).parameters  # any other would be passed on to the decoder
        inputs = {name: value for name, value in inputs.items() if name in known and name != "attention_mask"}
        blank = torch.zeros(*ids.shape, embedding.embedding_dim, device=device)
        try:
            with intercepting(embedding, blank), self.decoder.register_forward_pre_hook(stop, with_kwargs=True):
                self.wrapper(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=False, **inputs)
        except _Reached as reached:
            given = reached.args[0]
            reached.__traceback__ = None
            reached.args = ()
        if odd := [k for k, value in given.items() if isinstance(value, Tensor | dict | list) and k not in PASSED]:
            raise InputError(f"model.name: its decoder takes its own {odd[0]} for media; train it on text only")
        visual = torch.zeros_like(slots) if given.get(DEEP_MASK) is None else given[DEEP_MASK].flatten().cpu()
        places = slots.nonzero().squeeze(1)
        rows = given["inputs_embeds"][0].index_select(0, places.to(device))
        features = _Features(places - done.span.start, rows, visual[slots], list(given.get(DEEP) or ()))
        if self.remembers and self._size < KEPT:  # the first stay: each epoch would push out all of the last
            self._kept[media.key] = features.to("cpu")
            self._size += sum(tensor.nbytes for tensor in (rows, *features.deep))
        return features

    def _positions(self, media: Media) -> tuple[Tensor, float]:
        """How far its tokens' positions on each axis are from their places, and how far those of later tokens are."""
        assert self._rope
        done = self._loaded(media)
        given: dict[str, Any] = {name: torch.from_numpy(value) for name, value in done.inputs.items()}
        heard = given.get("feature_attention_mask")
        given |= {
            "input_ids": torch.from_numpy(done.ids)[None],
            "audio_seqlens": None if heard is None else heard.sum(1),
            "use_audio_in_video": heard is not None and media.kind == "video",
            "second_per_grids": given.get("video_second_per_grid"),
        }
        known = inspect.signature(self._rope).parameters
        axes = self._rope(**{name: value for name, value in given.items() if name in known})[0][:, 0].float()
        # Text goes on from the closing token, which in some versions of transformers lies before a long video's end.
        return (axes - torch.arange(len(done.ids)))[:, done.span], axes[:, -1].max().item() + 1 - len(done.ids)

    def _axes(self, spots: Sequence[tuple[Media, int]], window: range) -> Tensor:
        shifts = torch.zeros(3, max(window.stop, *(reach for _, reach in spots)))
        for media, reach in spots:
            if media.start < window.stop and reach > window.start:
                own, later = self._positions(media)
                shifts[:, media.start : media.end] += own
                shifts[:, media.end : reach] += later
        return shifts[:, window.start : window.stop]


def _clipped(features: _Features, start: int, length: int) -> _Features:
    """Those among `length` tokens, if the medium starts at `start` of them."""
    places = features.places + start
    low, high = torch.searchsorted(places, torch.tensor([0, length])).tolist()
    deep = slice(int(features.visual[:low].sum()), int(features.visual[:high].sum()))
    return _Features(
        places[low:high], features.rows[low:high], features.visual[low:high], [layer[deep] for layer in features.deep]
    )
