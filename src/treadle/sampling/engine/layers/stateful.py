"""Finding the modules of a model that need state of their own in each slot."""

from collections.abc import Callable, Iterable

from treadle.models.stock import Model
from treadle.sampling.engine.layers.passes import StatefulModule
from treadle.sampling.engine.layers.scan_mixer import scan_mixers
from treadle.sampling.engine.layers.sparse import sparse_parts
from treadle.sampling.engine.layers.stock_mixer import stock_mixers

# Each returns the decoding of one kind of module, for all such modules of a model.
FINDERS: tuple[Callable[[Model], Iterable[StatefulModule]], ...] = (scan_mixers, stock_mixers, sparse_parts)


def stateful_modules(model: Model) -> list[StatefulModule]:
    return [one for find in FINDERS for one in find(model)]
