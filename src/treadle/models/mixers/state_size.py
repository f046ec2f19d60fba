"""The size of the state that a model's mixers carry from one token to the next, which a sampler holds for each slot."""

from collections.abc import Callable, Mapping

from treadle.models.mixers.finding import MixerTraits
from treadle.models.stock import Model
from treadle.models.tiling.token_wise import Role, roles_of

# The elements of an operation's state, given the shapes of its inputs without their tokens.
STATE_ELEMENTS: dict[str, Callable[..., int]] = {
    "convolution": lambda x, weight, bias: weight[0] * (weight[1] - 1),
    "delta rule": lambda query, key, value, *_: value[0] * value[1] * key[1],
    "Mamba-2 scan": lambda x, dt, b, *_: x[0] * x[1] * b[1],
    "Mamba-1 scan": lambda x, dt, b, *_: x[0] * b[1],
}


def recurrent_state_bytes(model: Model, mixers: Mapping[Role, MixerTraits]) -> int:
    """Return the bytes of one sequence's state, in fp32. `mixers` may have been found in a shallower copy."""
    scans = [scan for role in roles_of(model).values() if role in mixers for scan in mixers[role].scans]
    return 4 * sum(STATE_ELEMENTS[scan.operation](*scan.shapes) for scan in scans)
