"""The makers' figures for common accelerators. MFU and the planner's time estimates both read this table."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """One model of accelerator. A link's speed is in each direction, which is half of what makers advertise."""

    name: str  # as `treadle plan --gpu` takes it
    pattern: str  # matches the name that its driver gives
    teraflops: float  # dense, in 16 bits with fp32 sums
    memory: float  # the GiB that a program sees, rounded down
    bandwidth: float  # of its memory, in GB/s
    link: float  # to the other cards of its machine, in GB/s: NVLink, or else PCIe
    pcie: float  # to the host, in GB/s
    capability: tuple[int, int]  # its compute capability, as torch gives it

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)


# The first whose pattern fits a device's name counts. Cards that NVLink joins only in pairs are given PCIe's speed.
CARDS = (
    Card("gb300", r"GB300", 2500, 276, 8000, 900, 225, (10, 3)),
    Card("gb200", r"GB200", 2500, 184, 8000, 900, 225, (10, 0)),
    Card("b300", r"B300", 2250, 267, 7700, 900, 64, (10, 3)),
    Card("b200", r"B200", 2250, 178, 7700, 900, 64, (10, 0)),
    Card("h200-nvl", r"H200 NVL", 835, 139, 4800, 64, 64, (9, 0)),
    Card("h100-nvl", r"H[18]00 NVL", 835, 93, 3900, 64, 64, (9, 0)),
    Card("h100-pcie", r"H[18]00 PCIe", 756, 79, 2000, 64, 64, (9, 0)),
    Card("gh200", r"GH200", 989, 94, 4000, 450, 450, (9, 0)),
    Card("h200", r"H200", 989, 139, 4800, 450, 64, (9, 0)),
    Card("h100", r"H100", 989, 79, 3350, 450, 64, (9, 0)),
    Card("h800", r"H800", 989, 79, 3350, 200, 64, (9, 0)),
    Card("h20", r"H20", 148, 95, 4000, 450, 64, (9, 0)),
    Card("a100-pcie", r"A[18]00 80GB PCIe", 312, 79, 1935, 32, 32, (8, 0)),
    Card("a100-40gb-pcie", r"A[18]00-PCIE-40GB", 312, 39, 1555, 32, 32, (8, 0)),
    Card("a100-40gb", r"A[18]00-SXM4-40GB", 312, 39, 1555, 300, 32, (8, 0)),
    Card("a100", r"A100", 312, 79, 2039, 300, 32, (8, 0)),
    Card("a800", r"A800", 312, 79, 2039, 200, 32, (8, 0)),
    Card("l40s", r"L40S", 362, 44, 864, 32, 32, (8, 9)),
    Card("l4", r"L4", 121, 22, 300, 32, 32, (8, 9)),
    Card("rtx5090", r"RTX 5090", 209, 31, 1792, 64, 64, (12, 0)),
    Card("rtx4090", r"RTX 4090", 165, 23.5, 1008, 32, 32, (8, 9)),
    Card("rtx3090", r"RTX 3090", 71, 23.5, 936, 32, 32, (8, 6)),
    Card("v100", r"V100-SXM2", 125, 31, 900, 150, 16, (7, 0)),
    Card("t4", r"T4", 65, 14.5, 320, 16, 16, (7, 5)),
    Card("mi325x", r"MI325X", 1307, 255, 6000, 448, 64, (9, 4)),
    Card("mi300x", r"MI300X", 1307, 191, 5300, 448, 64, (9, 4)),
)


def card_of(device_name: str) -> Card | None:
    """Return the card that a driver calls by this name, or None if the table lacks it."""
    return next((card for card in CARDS if re.search(rf"\b{card.pattern}\b(?! Laptop)", device_name)), None)
