"""Continuous batching over a paged KV cache: each step reads a bounded number of prompt tokens, and then decodes.

Requests start in their order, once there are pages for their prompts. If pages run out later, the sequence that started
last is preempted: it gives its pages back and reads its tokens again when there is room. The one that started first
always goes on, since a request that would not fit alone is refused.
"""

import functools
import traceback
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from treadle.sampling.engine.cache.budget import CacheSize, cache_size
from treadle.sampling.engine.cache.paged_cache import Match, PageCopy, PagedCache
from treadle.sampling.engine.decoder import Chunk, Decoder
from treadle.sampling.engine.requests import RequestQueue, check_request
from treadle.sampling.engine.sequence import RunningSequence, extend, sequences_of
from treadle.sampling.engine.stats import EngineStats, stats_of
from treadle.sampling.sampler import Completion, Request

# The prompt tokens that are read between two decoding steps, by device type.
PREFILL_TOKENS = {"cpu": 512}
ACCELERATOR_PREFILL_TOKENS = 4096
# A pass copies a layer's earlier keys and values out of their pages for each chunk, even if chunks share them. So the
# chunks of one pass may follow only this many times the tokens above, unless there is only one.
COPIED_TOKENS_RATIO = 32


class Engine:
    """The `Sampler` for autoregressive models. A request that fails gets the error, and the others go on."""

    def __init__(
        self, decoder: Decoder, slots: int, max_length: int, tokenizer: Any = None, cache_bytes: int | None = None
    ) -> None:
        self.decoder = decoder
        self._limits = slots, max_length, cache_bytes
        self._requests = RequestQueue(tokenizer)
        self._waiting: deque[RunningSequence] = deque()
        self._running: list[RunningSequence] = []  # those that have pages, in the order in which they started
        self._slots: dict[int, RunningSequence] = {}  # those of them that have read all but their last token
        self._preemptions = 0
        self._lacks_room = False  # for the next waiting sequence, and no sequence has read a chunk or left since

    @functools.cached_property
    def cache(self) -> PagedCache:
        """It is made when it is first needed, since that runs the model, whose weights may come late."""
        slots, max_length, cache_bytes = self._limits
        prefill_tokens = PREFILL_TOKENS.get(self.decoder.towers.model.device.type, ACCELERATOR_PREFILL_TOKENS)
        return self._open(cache_size(self.decoder.needs(max_length), slots, max_length, prefill_tokens, cache_bytes))

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its `max_tokens` may have together."""
        return self.cache.size.max_length

    def stats(self) -> EngineStats:
        """Return the load and the cache's use. Any thread may ask, once `max_length` has been read."""
        counts = len(self._running), len(self._waiting), self._preemptions
        return stats_of(self.cache, self.decoder.allocated_bytes, *counts)

    def submit(self, request: Request) -> Future[list[Completion]]:
        return self._requests.submit(request)

    def step(self) -> bool:
        """Read the next chunks of prompts, and draw one token for each sequence that has read its own."""
        self._update_requests()
        if not self._waiting and not self._running:
            return False
        try:
            self._read_prompts()
            self._decode()
        except Exception as error:  # no one request is to blame, and the fixed states may be half advanced
            if not self._running:
                raise
            traceback.clear_frames(error.__traceback__)  # which hold the step's tensors
            self._fail(self._running, error)
            # If the tensors could not grow, they would never have the pages that the pools have handed out.
            self.cache = self._open(self.cache.size)
        return True

    def clear_prefix_cache(self) -> None:
        """Forget all prefixes after the weights have changed, also those that running sequences will complete."""
        if "cache" in vars(self):
            self.cache.clear()

    def _open(self, size: CacheSize) -> PagedCache:
        self.decoder.open(size)
        return PagedCache(size)

    def _update_requests(self) -> None:
        for pending in self._requests.take_submitted():
            max_length = self.max_length
            try:
                check_request(pending.request, max_length, self.decoder.towers.model)
                self._waiting += sequences_of(pending)
            except Exception as error:
                pending.fail(error)
        if self._requests.take_cancelled():
            self._drop_ended()

    def _read_prompts(self) -> None:
        """Start waiting sequences and read chunks, in as many passes as it takes for some to find others' prefixes."""
        budget = self.cache.size.prefill_tokens
        while True:
            started = self._admit(budget)
            chunks = self._next_chunks(budget)
            if not started and not chunks:
                return
            budget -= sum(chunk.stop - chunk.start for chunk in chunks.values())
            self._prefill(chunks)

    def _admit(self, budget: int) -> bool:
        """Start the first waiting sequences, until `budget` tokens are to be read. Return whether any started."""
        cache = self.cache
        if not self._waiting or self._lacks_room or len(self._running) == cache.size.slots:
            return False
        claims = cache.claims(one.context for one in self._running)
        readers = [one for one in self._running if one.slot is None]
        budget -= sum(reader.context.unread for reader in readers)
        deferred: list[RunningSequence] = []  # they keep their turn, while another reads a prefix of theirs
        started: dict[RunningSequence, Match] = {}
        copies: list[PageCopy] = []
        while self._waiting and len(self._running) + len(deferred) < cache.size.slots:
            sequence = self._waiting[0]
            context = sequence.context
            match = self._match_unless_deferred(sequence, readers)
            if match is None:
                deferred.append(self._waiting.popleft())
                continue
            unread = len(context.tokens) - match.length
            if unread and budget <= 0:
                break
            if self._running and not cache.has_room(context, match, claims):
                self._lacks_room = True
                break
            copies += cache.start(context, match)
            claims = [others + own for others, own in zip(claims, cache.claims([context]), strict=True)]
            self._running.append(self._waiting.popleft())
            started[sequence] = match
            if unread:
                readers.append(sequence)
                # A snapshot of a whole cache must serve its group before the next one replaces it.
                budget = budget - unread if cache.needs.shares_pages else 0
        self._waiting.extendleft(reversed(deferred))
        if started:
            self._start(started, copies)
        return bool(started)

    def _match_unless_deferred(self, sequence: RunningSequence, readers: list[RunningSequence]) -> Match | None:
        """Return a sequence's cached prefix, or None if it should wait for a reader of a longer one.

        A look-up takes time for each page, so it is not repeated until that reader is near the end of what they share.
        """
        if sequence.awaited in readers and sequence.awaited.context.length < sequence.awaited_length:
            return None
        match = self.cache.match(sequence.context, sequence.most_cached)
        sequence.awaited = next((one for one in readers if self._gains_by_waiting(sequence, match, one)), None)
        if sequence.awaited is None:
            return match
        sequence.awaited_length = sequence.context.common_length(sequence.awaited.context) - self.cache.page_size
        return None

    def _gains_by_waiting(self, sequence: RunningSequence, match: Match, reader: RunningSequence) -> bool:
        if sequence.scoring:  # the cache has no scores
            return reader.pending is sequence.pending
        return self.cache.will_share(reader.context, sequence.context, match)

    def _start(self, started: dict[RunningSequence, Match], copies: list[PageCopy]) -> None:
        """Set up the sequences that were admitted, and draw a token for those whose whole prompt was cached."""
        self._prepare_pages(copies)
        read = {}
        for sequence, match in started.items():
            try:
                sequence.start(self.decoder.towers)
            except Exception as error:
                self._fail([sequence], error)
            if match.snapshot and match.snapshot.logits is not None and not sequence.context.unread:
                read[sequence] = match.snapshot.logits
        self._draw_after_reading(read)

    def _next_chunks(self, budget: int) -> dict[RunningSequence, Chunk]:
        """Return the chunks of the next pass, and give them pages. What cannot be cut may exceed the budget."""
        chunks: dict[RunningSequence, Chunk] = {}
        copied = 0
        for sequence in self._running:  # a preemption shortens the list from its end
            if sequence.slot is not None or budget <= 0:
                continue
            copied += sequence.context.length
            if chunks and copied > COPIED_TOKENS_RATIO * self.cache.size.prefill_tokens:
                break
            chunk = sequence.next_chunk(budget if self.cache.needs.continues else None)
            if not self._grow(sequence, chunk.stop):
                break
            chunks[sequence] = chunk
            budget -= chunk.stop - chunk.start
        return chunks

    def _prefill(self, chunks: dict[RunningSequence, Chunk]) -> None:
        if not chunks:
            return
        self._prepare_pages()
        failure = None
        try:
            all_logits, states = self.decoder.prefill(list(chunks.values()))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which hold the pass's activations
            failure = error
        if failure and len(chunks) == 1:
            self._fail(chunks, failure)
        elif failure:  # find out whose fault it was
            for sequence, chunk in chunks.items():
                if not sequence.pending.ended:
                    self._prefill({sequence: chunk})
        else:
            read = {}
            for (sequence, chunk), logits, state in zip(chunks.items(), all_logits, states, strict=True):
                self._record(chunk, logits, state)
                if not chunk.context.unread:
                    read[sequence] = logits
            self._draw_after_reading(read)

    def _record(self, chunk: Chunk, logits: Tensor, state: Any) -> None:
        """Note that a chunk has been read, and let other sequences find it."""
        context = chunk.context
        context.length = chunk.stop
        context.state = state
        if not context.unread:
            self.cache.publish(context, state, logits.clone())
        else:
            self.cache.publish(context, state if chunk.stop == context.branch else None)
        self.cache.slide(context)
        self._lacks_room = False

    def _draw_after_reading(self, logits: dict[RunningSequence, Tensor]) -> None:
        """Give slots to sequences that have read all their tokens, and draw the next."""
        sequences = []
        free_slots = (slot for slot in range(self.cache.size.slots) if slot not in self._slots)
        for sequence in logits:
            if sequence.pending.ended:
                continue
            if not sequence.request.max_tokens:
                sequence.completion.truncated = True
                self._finish(sequence)
                continue
            slot = next(free_slots)
            self.decoder.place(slot, sequence.context.state)
            sequence.context.state = None
            sequence.slot = slot
            self._slots[slot] = sequence
            sequences.append(sequence)
        if sequences:
            self._draw(sequences, torch.stack([logits[sequence] for sequence in sequences]))

    def _decode(self) -> None:
        for sequence in self._running:  # a preemption shortens the list from its end
            if sequence.slot is not None:
                self._grow(sequence, sequence.context.length + 1)
        if not self._slots:
            return
        self._compact()
        self._prepare_pages()
        sequences = [self._slots[slot] for slot in range(len(self._slots))]
        logits = self.decoder.decode([sequence.context for sequence in sequences])
        for sequence in sequences:
            sequence.context.length += 1
            self.cache.slide(sequence.context)
        self._draw(sequences, logits)

    def _compact(self) -> None:
        """Move the sequences into the first slots, which are the ones that the decoder advances."""
        count = len(self._slots)
        outside = [slot for slot in self._slots if slot >= count]
        free_slots = [slot for slot in range(count) if slot not in self._slots]
        for source, target in zip(outside, free_slots, strict=True):
            self.decoder.move(source, target)
            self._slots[target] = self._slots.pop(source)
            self._slots[target].slot = target

    def _draw(self, sequences: list[RunningSequence], logits: Tensor) -> None:
        continues = extend(sequences, logits)
        if any(sequence.pending.ended for sequence in sequences):
            self._drop_ended()
        for sequence, goes_on in zip(sequences, continues, strict=True):
            if not goes_on and not sequence.pending.ended:
                self._finish(sequence)

    def _grow(self, sequence: RunningSequence, length: int) -> bool:
        """Get a sequence the pages for `length` tokens, by preempting later ones. Return False if it is preempted."""
        while not self.cache.grow(sequence.context, length):
            last = self._running[-1]
            self._retire(last)
            self._waiting.appendleft(last)
            self._preemptions += 1
            if last is sequence:
                return False
        return True

    def _prepare_pages(self, copies: Sequence[PageCopy] = ()) -> None:
        self.decoder.prepare_pages([pool.highest for pool in self.cache.pools], copies)

    def _finish(self, sequence: RunningSequence) -> None:
        self._retire(sequence)
        sequence.pending.finish_one()

    def _retire(self, sequence: RunningSequence) -> None:
        """Take the pages of a sequence that has ended or is preempted, and keep them for whatever continues it."""
        needs = self.cache.needs
        sequence.keep_routes(self.decoder)
        if sequence.slot is not None and len(sequence.completion.tokens) > 1 and needs.continues:
            self.cache.publish(sequence.context, self.decoder.state(sequence.slot) if needs.fixed_bytes else None)
        self._release(sequence)

    def _release(self, sequence: RunningSequence) -> None:
        self.cache.release(sequence.context)
        self._running.remove(sequence)
        self._lacks_room = False
        if sequence.slot is not None:
            self.decoder.free(sequence.slot)
            del self._slots[sequence.slot]
            sequence.slot = None

    def _fail(self, sequences: Iterable[RunningSequence], error: Exception) -> None:
        for sequence in sequences:
            sequence.pending.fail(error)
        self._drop_ended()

    def _drop_ended(self) -> None:
        """Drop the sequences of requests that have failed or were cancelled."""
        self._waiting = deque(one for one in self._waiting if not one.pending.ended)
        self._lacks_room = False
        for sequence in [one for one in self._running if one.pending.ended]:
            self._release(sequence)
