"""The machines that a run is planned for: their cards, the links between those, and the hosts' memory."""

import socket
from dataclasses import dataclass, replace
from typing import Self

import torch

from treadle.parallel import devices
from treadle.parallel.cards import CARDS, Card, card_of
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe

# It lends its speeds to an accelerator that the table lacks.
DEFAULT_CARD = next(card for card in CARDS if card.name == "h100")
# GB/s between machines for each device, which is 200 Gb/s. It is low on purpose: too low a guess costs at most some
# recomputation, while too high a guess can leave the devices waiting for most of a step.
DEFAULT_NETWORK = 25.0


def local_card(device: torch.device) -> Card:
    """Return the card of one of this machine's devices. One that the table lacks still has its own capability."""
    card = card_of(devices.describe(device)) or DEFAULT_CARD
    return replace(card, capability=torch.cuda.get_device_capability(device)) if device.type == "cuda" else card


@dataclass(frozen=True)
class Cluster:
    """What the planner knows of the hardware, beside the kind of device and its memory."""

    card: Card
    network: float  # GB/s between machines, for each device and in each direction
    ranks_per_machine: int
    host_memory: float  # the bytes that one machine's ranks may plan with together
    sampler_rank: int | None = 0  # the rank whose device a sampler shares, or None if the sampler has its own

    @classmethod
    def of_run(cls, recipe: Recipe, mesh: Mesh) -> Self:
        """Describe the machines that the mesh runs on. All ranks call it."""
        place = socket.gethostname(), str(mesh.device), devices.memory(torch.device("cpu"), 1)
        places = mesh.gather(place)
        first_host = places[0][0]
        beside_sampler = {rank: device for rank, (host, device, _) in enumerate(places) if host == first_host}
        wanted = recipe.sampler.device or beside_sampler[0]
        sharers = (rank for rank, device in beside_sampler.items() if device in (wanted, f"{wanted}:0"))
        return cls(
            card=local_card(mesh.device),
            network=DEFAULT_NETWORK,
            ranks_per_machine=len(beside_sampler),
            host_memory=min(memory for _, _, memory in places),
            sampler_rank=next(sharers, None),
        )
