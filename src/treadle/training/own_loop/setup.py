"""Setting up a `Trainer` for a user's own loop: its recipe, its place among the ranks and its model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from treadle.data.readers.python_rows import as_json
from treadle.parallel import devices
from treadle.parallel.heap import tuned_heap
from treadle.parallel.launch.cluster import Place, process_group
from treadle.parallel.launch.places import given_places
from treadle.parallel.mesh import Mesh
from treadle.recipe.load import Overrides, RecipeLike, load_recipe
from treadle.recipe.sections.hardware import ParallelSettings
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.runs.checkpoint.format import TrainState
from treadle.runtime.errors import InputError, first_line
from treadle.training.build import build_policy
from treadle.training.inputs.hub_adapters import download_adapter
from treadle.training.inputs.hub_listings import shared_hub_listings
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.own_loop.folder import OwnLoopFolder
from treadle.training.own_loop.given_rows import GivenRows
from treadle.training.policy import Policy

# The keys that tell the built-in loop which rows to read, and when to stop, evaluate and save.
LOOP_KEYS = {
    "data": ("train", "eval", "held_out", "shuffle", "stream", "buffer"),
    "train": ("epochs", "eval_every"),
    "eval": (
        "generate",
        "metrics",
        "scorers",
        "rows",
        "max_tokens",
        "temperature",
        "threshold",
        "show",
        "best",
        "patience",
    ),
    "output": ("save_every", "save_interval", "export_every_save", "trackers", "project", "entity", "profile"),
    "recovery": ("restarts", "step_timeout", "time_limit"),
}


@dataclass(frozen=True)
class OwnLoop:
    """What a `Trainer` needs when no built-in loop stands around it."""

    policy: Policy
    resumed: TrainState | None
    folder: OwnLoopFolder
    rows: GivenRows

    def check_same_call(self, name: str) -> None:
        """Refuse a call that the other ranks are not making, since it would wait for them or pair with another."""
        names = self.policy.mesh.gather(name)
        if len(set(names)) > 1:
            other = next(rank for rank, theirs in enumerate(names) if theirs != names[0])
            raise InputError(
                f"Rank 0 called {names[0]} while rank {other} called {names[other]}. Make each call on every rank, "
                "also save and export: each rank holds a part of the model."
            )


class _SharedProcessGroup:
    """One process group for all the open `Trainer`s of this process. It lasts until the last of them closes."""

    def __init__(self) -> None:
        self._users = 0
        self._groups = ExitStack()

    @contextmanager
    def joined(self, place: Place, backend: str | None, settings: ParallelSettings) -> Iterator[None]:
        self._groups.enter_context(process_group(place, backend, settings))  # it keeps one that exists
        self._users += 1
        with ExitStack() as leaving:
            try:
                yield
            finally:
                self._users -= 1
                if not self._users:
                    leaving.enter_context(self._groups.pop_all())


_PROCESS_GROUP = _SharedProcessGroup()


def open_own_loop(source: RecipeLike, overrides: Overrides, overwrite: bool, stack: ExitStack) -> OwnLoop:
    """Join the other ranks, build the policy, and load its weights. They last as long as `stack`."""
    recipe, unused_keys = _load(source, overrides)
    kind = devices.kind_of(recipe.train.device)
    place = _place(recipe, kind)
    device = devices.claim(kind, place.local_rank)
    stack.enter_context(devices.working_on(device, recipe.train.deterministic))
    stack.enter_context(_PROCESS_GROUP.joined(place, devices.BACKENDS.get(device.type), recipe.parallel))
    mesh = Mesh(recipe.parallel, device)
    display = Display(speaks=mesh.rank == 0)
    if unused_keys:
        display.say(f"Your own loop takes the place of these keys, so they are not used: {', '.join(unused_keys)}.")
    with devices.forked_rng(device):
        return _build(recipe, mesh, place, display, overwrite, stack)


def _build(recipe: Recipe, mesh: Mesh, place: Place, display: Display, overwrite: bool, stack: ExitStack) -> OwnLoop:
    stack.enter_context(shared_hub_listings(recipe, mesh))
    inputs = mesh.on_all_ranks(lambda: RunInputs.read(recipe))
    folder = OwnLoopFolder(recipe, mesh, display, stack)
    checkpoint = folder.resume(inputs, overwrite)
    if checkpoint:
        inputs = inputs.as_recorded(checkpoint.state.inputs)
    policy = build_policy(recipe, inputs, mesh, devices.memory(mesh.device, place.local_world), display)
    policy.retry.resume(folder.folder, policy.memory, folder.overwrite_token)
    if policy.objective.needs.cached:
        raise InputError("objective.cache_reference needs all the rows beforehand, which a Trainer lacks; remove it")
    mesh.on_all_ranks(lambda: policy.load(checkpoint))
    if checkpoint:
        display.say(f"Resuming from {checkpoint.folder}; pass overwrite=True to start again.")
    stack.enter_context(tuned_heap(policy.heap_to_keep))
    folder.start_clock()
    rows = GivenRows(recipe, inputs, mesh, display, mesh.peers())
    return OwnLoop(policy, checkpoint.state if checkpoint else None, folder, rows)


def _load(source: RecipeLike, overrides: Overrides) -> tuple[Recipe, list[str]]:
    """Return the recipe without the built-in loop's keys, and those of them that it had set."""
    if isinstance(overrides, str):
        raise InputError(f"overrides: give a list or a mapping, such as [{overrides!r}]")
    if isinstance(overrides, Mapping):
        overrides = [_override(key, value) for key, value in overrides.items()]
    if isinstance(source, Mapping) and isinstance(data := source.get("data"), Mapping):
        # These keys may hold rows, as for `treadle.train`. They are not read, so any path can stand in.
        paths = {key: "unread.jsonl" for key in ("train", "eval") if data.get(key) is not None}
        source = {**source, "data": {**data, **paths}}
    recipe = load_recipe(source, overrides, download_adapter=download_adapter)
    _check_objective(recipe)
    _check_schedule(recipe)
    if recipe.output.hub:
        raise InputError(
            "output.hub uploads the result when training ends, and a Trainer cannot know when that is. Override it "
            'with output.hub=null, and call treadle.export(trainer.export(DIR), push="OWNER/NAME").'
        )

    given = recipe.model_dump(mode="json", exclude_unset=True)
    unused = [f"{name}.{key}" for name, keys in LOOP_KEYS.items() for key in keys if _is_set(recipe, name, key)]
    for name, keys in LOOP_KEYS.items():
        given[name] = {key: value for key, value in given.get(name, {}).items() if key not in keys}
    return Recipe.model_validate(given), unused


def _override(key: str, value: Any) -> str:
    try:
        return f"{key}={json.dumps(value, default=as_json, ensure_ascii=False)}"
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: {first_line(error)}") from None


def _is_set(recipe: Recipe, name: str, key: str) -> bool:
    section = getattr(recipe, name)
    return key in section.model_fields_set and bool(section.changed(key))


def _check_objective(recipe: Recipe) -> None:
    if recipe.objective.sampling:
        raise InputError(
            f"objective.name: {recipe.objective.name} makes its own rollouts, which only treadle.train does. In your "
            "own loop, call trainer.sample, and train on its answers with sft or an objective of your own."
        )


def _check_schedule(recipe: Recipe) -> None:
    optimizer = recipe.optimizer
    if not recipe.train.steps and (optimizer.schedule != "constant" or 0 < optimizer.warmup < 1):
        key = "warmup" if optimizer.schedule == "constant" else "schedule"
        raise InputError(
            f"optimizer.{key}: {getattr(optimizer, key)} needs the length of the run. Set train.steps, or remove the "
            "key and give each rate to optim_step(lr=...)."
        )


def _place(recipe: Recipe, kind: str) -> Place:
    """Return this process's place among the ranks. A `Trainer` starts no process of its own."""
    places = given_places(recipe.parallel, kind)
    if len(places) > 1:
        raise InputError("A Trainer needs a process for each rank: give srun a task for each device, or use torchrun.")
    if places:
        return places[0]
    needed = recipe.parallel.fewest if recipe.parallel.processes == "auto" else recipe.parallel.processes
    if needed > 1:
        raise InputError(
            f"parallel: this layout needs {needed} processes, and a Trainer starts none. Run your script with "
            f"`torchrun --standalone --nproc-per-node {needed} SCRIPT`, or leave parallel at its defaults."
        )
    return Place()
