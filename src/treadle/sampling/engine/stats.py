"""How busy an engine is, and how full its cache."""

from dataclasses import dataclass

from treadle.sampling.engine.cache.paged_cache import PagedCache


@dataclass(frozen=True)
class EngineStats:
    """The bytes are those of pages and of a hybrid's fixed states."""

    running: int  # completions that have pages
    waiting: int  # completions that wait for a slot or for pages
    preemptions: int  # since the start
    used_bytes: int  # by running completions
    cached_bytes: int  # by prefixes that none of them uses, which are evicted as needed
    allocated_bytes: int  # the memory that the cache has taken so far
    capacity_bytes: int


def stats_of(cache: PagedCache, decoder_bytes: int, running: int, waiting: int, preemptions: int) -> EngineStats:
    """`decoder_bytes` is the memory that the decoder has taken for pages and slots."""
    fixed_bytes = cache.needs.fixed_bytes
    pools = list(zip(cache.pools, cache.needs.page_bytes.values(), strict=True))
    idle_bytes = sum(len(pool.idle) * size for pool, size in pools) if cache.needs.shares_pages else 0
    snapshot_bytes = len(cache.index.snapshots) * fixed_bytes
    return EngineStats(
        running,
        waiting,
        preemptions,
        used_bytes=sum(len(pool.users) * size for pool, size in pools) + running * fixed_bytes,
        cached_bytes=idle_bytes + snapshot_bytes,
        allocated_bytes=decoder_bytes + snapshot_bytes,
        capacity_bytes=cache.size.nbytes,
    )
