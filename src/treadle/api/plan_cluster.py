"""The cluster that `treadle plan` plans for: what its options say, and what it assumes for the rest."""

import math
from dataclasses import dataclass, replace

import torch

from treadle.parallel import devices
from treadle.parallel.cards import CARDS, Card, card_of
from treadle.parallel.devices import USABLE
from treadle.parallel.launch.places import count_processes, sampler_index
from treadle.planning.card_support import check_card
from treadle.planning.cluster import DEFAULT_CARD, DEFAULT_NETWORK, Cluster, local_card
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError

GIB = 2**30
CPU = torch.device("cpu")
# For machines other than this one, unless the options say otherwise.
DEVICES_PER_MACHINE = 8
HOST_PER_DEVICE_MEMORY = 2
SMALLEST_HOST = 64 * GIB


@dataclass(frozen=True)
class ClusterOptions:
    """The options of `treadle plan` that describe hardware. One that is None is this machine's, or assumed."""

    device: str | None = None
    gpu: str | None = None
    memory: float | None = None  # GiB
    host_memory: float | None = None  # GiB
    per_machine: int | None = None
    link: float | None = None  # GB/s, like the next two
    network: float | None = None
    pcie: float | None = None

    def check(self) -> None:
        if self.device is not None and self.device not in USABLE:
            raise InputError(f"--device: {self.device} is not one of {', '.join(USABLE)}")
        for option, value, meaning in (
            ("--memory", self.memory, "the size of a device in GiB, such as 79 for an H100"),
            ("--host-memory", self.host_memory, "the size of a machine's memory in GiB, such as 512"),
            ("--link", self.link, "a speed in GB/s, such as 450"),
            ("--network", self.network, "a speed in GB/s, such as 50 for 400 Gb/s"),
            ("--pcie", self.pcie, "a speed in GB/s, such as 32"),
        ):
            if isinstance(value, str):
                raise InputError(f"{option}: {value} is not a number; give {meaning}, without the unit")
            if value is not None and not 0 < value < 1e6:
                raise InputError(f"{option}: {value:g} is not {meaning}")
        count = self.per_machine
        if count is not None and (isinstance(count, str) or count < 1 or count % 1):
            raise InputError(f"--per-machine: {count} is not a number of devices, such as 8")

    @property
    def elsewhere(self) -> bool:
        """Whether they describe devices other than this machine's."""
        return bool(self.gpu or self.memory)


@dataclass(frozen=True)
class PlannedCluster:
    """The devices of a plan."""

    kind: str
    processes: int
    memory: float  # the bytes that each rank may plan with
    cluster: Cluster
    as_trained: Cluster  # with the speeds that `treadle train` would assume on it
    known_card: bool  # if false, another card has lent its speeds


def cluster_of(recipe: Recipe, options: ClusterOptions) -> PlannedCluster:
    """Return the cluster that the options describe. By default it is this machine."""
    options.check()
    kind = _kind(recipe, options)
    if kind in ("cpu", "mps"):
        return _host_only(recipe, options, kind)

    is_here = kind == devices.kind_of("auto") and not options.elsewhere
    if not is_here and not options.elsewhere:
        raise InputError(f"This machine has no {kind} device, so give the memory of one: --memory 79, or --gpu h100")
    card = card_of(devices.describe(torch.device(kind))) if is_here else _named_card(options.gpu)
    if is_here:
        memory = float(devices.memory(torch.device(kind), 1))
    else:
        memory = USABLE[kind] * GIB * (options.memory or (card or DEFAULT_CARD).memory)

    reserved = sampler_index(recipe.sampler.device, kind)
    processes = count_processes(recipe.parallel, kind if kind == devices.kind_of("auto") else "cpu", reserved)
    per_machine = options.per_machine or (devices.count(kind) if is_here else DEVICES_PER_MACHINE)
    ranks_per_machine = min(per_machine, processes)
    if options.host_memory:
        host_memory = USABLE["cpu"] * options.host_memory * GIB
    elif is_here:
        host_memory = devices.memory(CPU, 1)
    else:
        device_memory = ranks_per_machine * memory / USABLE[kind]
        host_memory = USABLE["cpu"] * max(SMALLEST_HOST, HOST_PER_DEVICE_MEMORY * device_memory)

    sampler_rank = _sampler_rank(recipe, kind, spare_device=processes < per_machine)
    if reserved and reserved >= per_machine:
        raise InputError(f"sampler.device: a machine with {per_machine} devices has no {recipe.sampler.device}")
    assumed_card = local_card(torch.device(kind)) if is_here else card or DEFAULT_CARD
    check_card(recipe, kind, assumed_card if is_here else card)
    usual = Cluster(assumed_card, DEFAULT_NETWORK, ranks_per_machine, host_memory, sampler_rank)
    given_card = replace(usual.card, link=options.link or usual.card.link, pcie=options.pcie or usual.card.pcie)
    given = replace(usual, card=given_card, network=options.network or usual.network)
    return PlannedCluster(kind, processes, memory, given, usual, known_card=card is not None)


def _kind(recipe: Recipe, options: ClusterOptions) -> str:
    if options.device:
        return options.device
    if options.gpu:
        return "cuda"
    if recipe.train.device != "auto":
        return recipe.train.device
    local_kind = devices.kind_of("auto")
    return "cuda" if options.memory and local_kind == "cpu" else local_kind


def _host_only(recipe: Recipe, options: ClusterOptions, kind: str) -> PlannedCluster:
    """Return one machine whose ranks all compute in its own memory."""
    for name in ("gpu", "host_memory", "per_machine", "link", "network", "pcie"):
        if getattr(options, name) is not None:
            raise InputError(
                f"--{name.replace('_', '-')} has no effect on a {kind} device; remove it, or plan for GPUs: "
                "--device cuda --gpu h100"
            )
    check_card(recipe, kind, None)
    processes = count_processes(recipe.parallel, kind)
    if options.memory:
        host_memory = USABLE[kind] * options.memory * GIB
        memory = host_memory / processes
    else:
        host_memory = devices.memory(CPU, 1)
        memory = devices.memory(torch.device(kind), processes)
    sampler_rank = _sampler_rank(recipe, kind, spare_device=False)
    cluster = Cluster(DEFAULT_CARD, math.inf, processes, host_memory, sampler_rank)
    return PlannedCluster(kind, processes, memory, cluster, cluster, known_card=False)


def _named_card(name: str | None) -> Card | None:
    if name is None:
        return None
    cards = {card.name: card for card in CARDS}
    if name.lower() not in cards:
        raise InputError(
            f"--gpu: {name} is not one of {', '.join(sorted(cards))}. Name the nearest, and give --memory and --link"
        )
    return cards[name.lower()]


def _sampler_rank(recipe: Recipe, kind: str, spare_device: bool) -> int | None:
    """Return the rank that shares the sampler's device. The ranks leave a named device out if they can spare it."""
    if (recipe.sampler.device or kind).partition(":")[0] != kind:
        return None
    index = sampler_index(recipe.sampler.device, kind)
    if index is None:
        return 0
    return None if spare_device else index
