"""What a run would pick or refuse on a card, told from the table of cards, so that the card need not be here."""

from treadle.kernels.attention import AttentionCall
from treadle.kernels.attention_choice import FEATURES, LayerKind, calls_by_kind, missing_feature
from treadle.kernels.slots import PLATFORMS
from treadle.parallel.cards import Card
from treadle.planning.workload import Workload
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError

EMULATED_BF16 = (
    "this GPU has no bf16, and emulates it at about fp32's speed, with attention that keeps all its scores; set "
    "train.precision=fp16 train.weights=fp32"
)


def check_card(recipe: Recipe, kind: str, card: Card | None) -> None:
    """Refuse the settings that a run would refuse on this kind of device. `card` is None if it is not known."""
    name = card.name if card and kind == "cuda" else kind
    has_fp8 = kind == "cpu" or (kind == "cuda" and (card is None or card.has_fp8))
    if recipe.train.precision == "fp8" and not has_fp8:
        raise InputError(f"train.precision: fp8 needs a GPU of compute capability 8.9 or more, unlike {name}; use bf16")
    if recipe.train.compile is True and kind not in ("cpu", "cuda"):
        raise InputError(
            f"train.compile cannot run on {name}, because it needs a CPU or CUDA; set train.compile: false"
        )
    for slot, backend in vars(recipe.kernels).items():
        if reason := unsupported_reason(backend, kind, card):
            raise InputError(f"kernels.{slot}: {backend} cannot run on {name}, because {reason}; use auto")


def unsupported_reason(backend: str, kind: str, card: Card | None) -> str | None:
    """Return why a kernel's back end cannot run on a device, whatever is installed, or None if it can."""
    platform = PLATFORMS.get(backend)
    if platform is None:
        return None
    return platform.wrong_hardware(kind, card.capability[0] if card else None)


def attention_kinds(workload: Workload) -> dict[LayerKind, str]:
    """Return how an accelerator would attend in each kind of layer.

    That is `flash`, memory-efficient `sdpa`, or `eager`, which keeps the scores.
    """
    wanted = workload.recipe.kernels.attention
    calls = workload.traits.calls
    if wanted in FEATURES and (lacking := missing_feature(wanted, calls, workload.dtype, workload.needs.blocks)):
        raise InputError(f"kernels.attention: {wanted} cannot run this model, because {lacking}; use auto")
    return {kind: _attention_kind(workload, group) for kind, group in calls_by_kind(calls).items()}


def _attention_kind(workload: Workload, calls: list[AttentionCall]) -> str:
    # flex has every feature of the other flash kernels, and takes as little memory.
    lacking = missing_feature("flex", calls, workload.dtype, workload.needs.blocks)
    suits_flash = not lacking and not unsupported_reason("flex", "cuda", workload.cluster.card)
    if suits_flash and workload.recipe.kernels.attention != "sdpa":
        return "flash"
    suits_sdpa = not missing_feature("sdpa", calls, workload.dtype, workload.needs.blocks)
    # Before Ampere, SDPA has only its plain formula for bf16.
    return "sdpa" if suits_sdpa and not workload.emulates_bf16 else "eager"
