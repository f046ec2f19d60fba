"""What a run writes, and how it survives faults."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from treadle.recipe.sections.repository import check_repository
from treadle.recipe.sections.values import Count, ExportDtype, Name, Natural, Positive, Section, listed

UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def _seconds(value: Any) -> Any:
    """Turn a length of time, such as `90m` or `23:30:00`, into seconds."""
    if not isinstance(value, str):
        return value
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):  # as Slurm writes it
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), UNITS.values(), strict=True))
    if re.fullmatch(r"(\d+(\.\d+)?[dhms] ?)+|\d+(\.\d+)?", value):
        return sum(float(number) * UNITS[unit or "s"] for number, unit in re.findall(r"([\d.]+)([dhms]?)", value))
    raise ValueError(f"should be seconds, or a length of time such as 90m, 1d12h or 23:30:00, not {value!r}")


Duration = Annotated[Positive, BeforeValidator(_seconds)]


class HubSettings(Section):
    """The repository on the hub that gets the run's result."""

    name: Annotated[str, AfterValidator(check_repository)]
    """`OWNER/NAME`, or `OWNER/NAME@BRANCH`. Without an owner, it is the token's user's."""
    private: bool = True
    """A new repository is private, and a public one is refused. With false, a new one is public."""
    every_save: bool = False
    """Also upload the result so far after each checkpoint, while training goes on."""


def _named(value: Any) -> Any:
    """Let a repository's name stand for the section."""
    return {"name": value} if isinstance(value, str) else value


class OutputSettings(Section):
    """The `output` section: the run folder, checkpoints, exports and trackers."""

    dir: Name = "runs/default"
    """The run folder."""
    save_every: Count | None = 500
    """Steps between checkpoints; null asks for none by step. There is always one at the last step."""
    save_interval: Duration = 1800
    """Also save once this long has passed without a checkpoint: seconds, `30m` or `2h`. The next one replaces it."""
    keep: Count | None = 2
    """How many checkpoints stay; null keeps all."""
    dtype: ExportDtype = "auto"
    """The export's dtype. `auto` is the source model's, but fp32 for an adapter, or where 16 bits would round the
    training away."""
    export_every_save: bool = False
    """Also export each checkpoint, to `exports/step-N`."""
    hub: Annotated[HubSettings | None, BeforeValidator(_named)] = None
    """Upload the result to [the hub](hub.md) when training ends: `OWNER/NAME`, or a mapping of the keys below."""
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "trackio"], ...], BeforeValidator(listed)] = ()
    """Which of `tensorboard`, `wandb` and `trackio` get the metrics too."""
    project: Name | None = None
    """The project in `wandb` and `trackio`. If absent it is `WANDB_PROJECT` for the first, or else `treadle`."""
    entity: Name | None = None
    """The user or team in `wandb`. If absent it is `WANDB_ENTITY`, or else the account's default."""
    profile: Annotated[tuple[Count, ...], BeforeValidator(listed)] = ()
    """Steps of which each rank writes a profiler's trace, into `profiles/`."""


class RecoverySettings(Section):
    """The `recovery` section: restarts, time limits and running out of memory."""

    restarts: Natural = 0
    """How often the ranks are started again, from the latest checkpoint, after one has crashed, been killed or hung."""
    out_of_memory: Literal["retry", "stop"] = "retry"
    """`retry` does a step that runs out of memory again, with smaller packs or more recomputation, and keeps those."""
    step_timeout: Duration | None = None
    """A step that takes longer, with its evaluation and its save, counts as hung. Given like `time_limit`."""
    time_limit: Duration | None = None
    """Save and stop before the command has run for this long: seconds, `90m`, `1d12h` or `23:30:00`."""
