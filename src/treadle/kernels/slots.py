"""Which entry fills each slot."""

from collections.abc import Mapping
from dataclasses import dataclass

from treadle.errors import InputError


@dataclass(frozen=True)
class Kernels:
    attention: str
    rms_norm: str
    swiglu: str
    rope: str
    head: str
    experts: str


def choose(slot: str, wanted: str, obstacles: Mapping[str, str | None]) -> str:
    """`obstacles` lists the entries, fastest first, each with the reason why it cannot run, if there is one."""
    if wanted == "auto":
        return next(entry for entry, obstacle in obstacles.items() if not obstacle)
    if obstacles[wanted]:
        usable = ", ".join(entry for entry, obstacle in obstacles.items() if not obstacle)
        raise InputError(f"kernels.{slot}: {wanted} cannot run here, because {obstacles[wanted]}. These can: {usable}")
    return wanted
