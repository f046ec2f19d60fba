"""Random traffic through the scheduler, the allocator and the prefix index, with a model that checks what it reads."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from treadle.data.sample import Media
from treadle.runtime.errors import InputError
from treadle.sampling.engine import scheduler
from treadle.sampling.engine.cache.budget import EVERYTHING, CacheNeeds, Reach, cache_size
from treadle.sampling.engine.cache.paged_cache import PagedCache
from treadle.sampling.engine.scheduler import Engine
from treadle.sampling.sampler import Request, complete

PAGE = 4
VOCABULARY = 3  # so that unrelated sequences share tokens too
KIB = 1024
KINDS = {
    "dense": CacheNeeds(PAGE, {EVERYTHING: KIB}),
    "windows": CacheNeeds(PAGE, {EVERYTHING: KIB, Reach(window=6): KIB, Reach(chunk=10): KIB}),
    "hybrid": CacheNeeds(PAGE, {EVERYTHING: KIB}, KIB),
    "hybrid with a window": CacheNeeds(PAGE, {EVERYTHING: 0, Reach(window=3): KIB}, KIB),
    "whole prompts": CacheNeeds(PAGE, {EVERYTHING: KIB, Reach(window=3): KIB}, KIB, continues=False),
    "own caches": CacheNeeds(PAGE, {EVERYTHING: KIB}, KIB, continues=False, shares_pages=False),
}


def history(context, length):
    """Return all that the entry of the token before `length` depends on."""
    return tuple(context.tokens[:length]), tuple(item for item in context.media if item.start < length)


class CheckingDecoder:
    """Stores each token's whole history as its entry, and as the fixed state. It notes the weights that made each."""

    allocated_bytes = 0

    def __init__(self, needs):
        self.own_needs = needs
        table = nn.Embedding(VOCABULARY, 1)
        model = SimpleNamespace(
            device=torch.device("cpu"), get_input_embeddings=lambda: table, get_output_embeddings=lambda: None
        )
        self.towers = SimpleNamespace(model=model, shift=lambda media: 0)
        self.entries = {}  # by pool, page and offset
        self.slots = {}
        self.histories = {}  # of each context's tokens
        self.version = 0
        self.started = {}  # the weights' version when each context first ran
        self.tokens_read = 0

    def needs(self, max_length):
        return self.own_needs

    def open(self, size):
        self.size = size

    def prepare_pages(self, highest, copies=()):
        assert all(page <= capacity for page, capacity in zip(highest, self.size.pages, strict=True))
        self.entries |= {
            (pool, target, offset): self.entries.get((pool, source, offset))
            for pool, source, target in copies
            for offset in range(PAGE)
        }

    def read(self, context, start, stop, state):
        """Check what the tokens attend to, and store theirs. Return the fixed state."""
        histories = self.histories.setdefault(context, [])
        histories += [history(context, length + 1) for length in range(len(histories), stop)]
        tables = context.tables.tolist()
        oldest = self.version
        if start and self.own_needs.fixed_bytes:
            assert state[0] == history(context, start)
            oldest = state[1]
        for pool, (window, chunk) in enumerate(self.own_needs.page_bytes):
            for place in range(start):
                if (not window or start - place < window) and (not chunk or place // chunk == start // chunk):
                    page = tables[pool][place // PAGE]
                    tokens, version = self.entries[pool, page, place % PAGE]
                    assert page
                    assert tokens == histories[place]
                    oldest = min(oldest, version)
        assert oldest >= self.started[context], "it found what older weights had computed"
        for pool in range(len(self.size.pages)):
            for place in range(start, stop):
                self.entries[pool, tables[pool][place // PAGE], place % PAGE] = histories[place], oldest
        return history(context, stop), oldest

    def prefill(self, chunks):
        for chunk in chunks:
            assert self.own_needs.continues or (chunk.start, chunk.stop) == (0, len(chunk.context.tokens))
            assert not any(
                item.start < cut < item.end for item in chunk.context.media for cut in (chunk.start, chunk.stop)
            )
            if any(item.digest == "broken" and chunk.start <= item.start < chunk.stop for item in chunk.context.media):
                raise InputError("a broken image")
        self.tokens_read += sum(chunk.stop - chunk.start for chunk in chunks)
        states = [self.read(chunk.context, chunk.start, chunk.stop, chunk.context.state) for chunk in chunks]
        return torch.stack([logits_after(state[0]) for state in states]), states

    def decode(self, contexts):
        assert set(self.slots) == set(range(len(contexts)))
        for slot, context in enumerate(contexts):
            self.slots[slot] = self.read(context, context.length, context.length + 1, self.slots[slot])
        return torch.stack([logits_after(self.slots[slot][0]) for slot in range(len(contexts))])

    def place(self, slot, state):
        self.slots[slot] = state

    def state(self, slot):
        return self.slots[slot]

    def move(self, source, target):
        self.slots[target] = self.slots.pop(source)

    def free(self, slot):
        del self.slots[slot]

    def routes(self, slot, context, start):
        return None


def logits_after(tokens_and_media):
    tokens, media = tokens_and_media
    return torch.tensor([hash(tokens) % 101 / 50, sum(len(item.digest) for item in media) % 7 / 3, 0.0])


@pytest.fixture
def engine_of(monkeypatch):
    start = PagedCache.start
    decoders = []

    def starting(cache, context, match):
        decoders[-1].started[context] = decoders[-1].version
        return start(cache, context, match)

    def build(kind, slots, cache_bytes=None, prefill_tokens=7):
        monkeypatch.setitem(scheduler.PREFILL_TOKENS, "cpu", prefill_tokens)
        decoders.append(CheckingDecoder(KINDS[kind]))
        return Engine(decoders[-1], slots, 60, cache_bytes=cache_bytes)

    monkeypatch.setattr(PagedCache, "start", starting)
    return build


def assert_every_page_is_accounted_for(engine):
    cache = engine.cache
    nodes = list(cache.index.root.children.values())
    for node in nodes:
        assert node.keys == sorted(node.children)
        nodes += node.children.values()
    for index, pool in enumerate(cache.pools):
        users = Counter(page for one in engine._running for page in one.context.tables[index].tolist() if page)
        indexed = [node.pages[index] for node in nodes if node.pages[index]]
        assert len(indexed) == len(set(indexed))
        assert (pool.users, set(pool.idle)) == (users, set(indexed) - set(users))
        assert sorted([*users, *pool.idle, *pool._free]) == list(range(1, pool.highest + 1))
    snapshots = {snapshot for node in [cache.index.root, *nodes] for snapshot in node.snapshots.values()}
    assert snapshots == set(cache.index.snapshots)
    assert len(snapshots) <= cache.size.slots + 1
    assert {snapshot.node for snapshot in snapshots} <= set(nodes)


def random_request(rng, earlier, max_length):
    """Return a request that goes on from a part of an earlier one, or from all of it."""
    tokens, media = rng.choice(earlier[-8:])
    kept = min(max_length - 1, rng.choice([len(tokens), rng.randint(0, len(tokens))]))
    prompt = tokens[:kept] + rng.choices(range(VOCABULARY), k=rng.choice([0, 1, 3, 9, 30]) + (not kept))
    prompt = prompt[: max_length - 1]
    media = [item for item in media if item.end <= kept and rng.random() < 0.9]
    if len(prompt) - kept > 2 and rng.random() < 0.3:
        digest = rng.choice(["a", "a", "bb", "bb", "broken"])
        media.append(Media("image", (), digest, rng.randint(1, len(prompt) - kept), kept))
    max_tokens = rng.randint(0, min(25, max_length - len(prompt)))
    return Request(prompt, max_tokens, rng.randrange(4), rng.choice([1, 1, 2, 5]), media=tuple(media))


def run_traffic(engine, rng, requests=30):
    """Submit and cancel requests and change the weights at random, and return what became of each request."""
    earlier = [([], ())]
    futures = {}

    def remember(future, request):
        if not future.cancelled() and not future.exception():
            earlier.append(([*request.prompt, *future.result()[0].tokens], request.media))

    for _ in range(3000):
        while len(futures) < requests and rng.random() < 0.3:
            request = random_request(rng, earlier, engine.max_length)
            future = engine.submit(request)
            future.add_done_callback(lambda done, request=request: remember(done, request))
            futures[future] = request
        if futures and rng.random() < 0.05:
            rng.choice(list(futures)[-5:]).cancel()
        if rng.random() < 0.03:
            engine.decoder.version += 1
            engine.clear_prefix_cache()
        busy = engine.step()
        assert_every_page_is_accounted_for(engine)
        if not busy and len(futures) == requests:
            return futures
    raise AssertionError("the engine is stuck")


def check_traffic(engine_of, kind, seed):
    rng = random.Random(seed)
    budget = rng.choice([7, 12, 20, 45]) * KIB * len(KINDS[kind].page_bytes)
    engine = engine_of(kind, rng.choice([1, 3, 8]), budget, rng.choice([1, 5, 16]))
    found = 0
    for future, request in run_traffic(engine, rng).items():
        if future.cancelled():
            continue
        if any(item.digest == "broken" for item in request.media):
            assert isinstance(future.exception(0), InputError)
            continue
        for completion in future.result(0):
            assert len(completion.tokens) == request.max_tokens
            found += completion.cached_tokens
            for index, token in enumerate(completion.tokens):
                logits = logits_after(((*request.prompt, *completion.tokens[:index]), request.media))
                assert abs(completion.log_probs[index] - logits.log_softmax(0)[token].item()) < 1e-5
    stats = engine.stats()
    assert (stats.used_bytes, stats.running, stats.waiting) == (0, 0, 0)
    assert stats.cached_bytes <= stats.capacity_bytes <= budget
    return found, stats.preemptions


@pytest.mark.parametrize("kind", KINDS)
def test_under_random_traffic_each_sequence_reads_its_own_tokens_and_no_page_is_lost(kind, engine_of):
    found, preemptions = zip(*(check_traffic(engine_of, kind, seed) for seed in range(5)), strict=True)
    assert sum(found) > 0
    assert sum(preemptions) > 0


def test_the_check_notices_pages_of_older_weights(engine_of, monkeypatch):
    monkeypatch.setattr(PagedCache, "clear", lambda cache: cache.index.clear())  # running sequences still publish
    with pytest.raises(AssertionError, match="older weights"):
        [check_traffic(engine_of, "dense", seed) for seed in range(5)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("slots", [2, 8])
def test_a_prompt_is_read_once_for_a_group_and_for_equal_requests_of_one_step(kind, slots, engine_of):
    engine = engine_of(kind, slots)
    prompt = [0, 1, 2] * 10
    groups = complete(engine, [Request(prompt, 3, 0, 4), Request(prompt, 3, 4), Request(prompt, 3, 5)])
    assert engine.decoder.tokens_read == 30
    assert [one.cached_tokens for group in groups for one in group] == [0, 30, 30, 30, 30, 30]


@pytest.mark.parametrize(("kind", "readings"), [("dense", 1), ("windows", 1), ("hybrid", 2)])
@pytest.mark.parametrize("prefill_tokens", [8, 100])
def test_requests_of_one_step_share_a_system_prompt(kind, readings, prefill_tokens, engine_of):
    """A hybrid's second request shows where they part, and leaves a snapshot there."""
    engine = engine_of(kind, 8, prefill_tokens=prefill_tokens)
    system = [0, 1, 2] * 7 + [0]
    complete(engine, [Request([*system, first, 0, 0], 2, 0) for first in range(3)])
    assert engine.decoder.tokens_read == readings * len(system) + 3 * 3


def test_of_caches_that_share_no_pages_only_one_is_kept_and_each_group_reads_once(engine_of):
    engine = engine_of("own caches", 8, prefill_tokens=100)
    complete(engine, [Request([0] * 20 + [last], 3, 0, 2) for last in range(3)])
    assert (engine.decoder.tokens_read, len(engine.cache.index.snapshots)) == (3 * 21, 1)


def test_the_least_recently_used_prefix_is_evicted_first(engine_of):
    engine = engine_of("dense", 1, 6 * KIB)
    first, second, third = (Request([token] * 12, 0, 0) for token in range(3))
    groups = [complete(engine, [request])[0] for request in (first, second, first, third, first, second)]
    assert [group[0].cached_tokens for group in groups] == [0, 0, 12, 0, 12, 0]


def test_a_window_keeps_only_the_pages_that_it_sees(engine_of):
    engine = engine_of("windows", 1)
    engine.submit(Request([1] * 30, 30, 0))
    for _ in range(30):
        engine.step()
    full, window, chunk = (len(pool.users) for pool in engine.cache.pools)
    assert (full, window <= 3, chunk <= 4) == (14, True, True)


def test_a_budget_goes_mostly_to_the_layers_that_see_everything():
    needs = CacheNeeds(16, {EVERYTHING: 2**20, Reach(window=1024): 5 * 2**20})
    size = cache_size(needs, 64, 2**17, 512, 6 * 2**30)
    assert size.nbytes <= 6 * 2**30
    assert size.max_length > 2.5 * 16 * 2**10  # which is what pools of one length would hold
    with pytest.raises(InputError, match="too small for this model, which needs at least 6,291,456"):
        cache_size(needs, 64, 2**17, 512, 2**20)
