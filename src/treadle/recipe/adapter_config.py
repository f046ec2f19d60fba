"""Reading PEFT's `adapter_config.json`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from treadle.runtime.errors import InputError
from treadle.runtime.file_names import ADAPTER_CONFIG
from treadle.runtime.json_files import read_object

DEFAULTS = {"r": 8, "lora_alpha": 8}  # PEFT's

Alpha = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Tokens = list[NonNegativeInt]


class _LoftqKeys(BaseModel, strict=True):
    loftq_bits: Literal[2, 4, 8] = 4
    loftq_iter: PositiveInt = 1


class _Keys(BaseModel, strict=True):
    """The keys that treadle reads in any kind of adapter."""

    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None


class _LoraKeys(_Keys):
    r: PositiveInt
    lora_alpha: Alpha
    use_rslora: bool | None = None
    use_dora: bool | None = None
    ensure_weight_tying: bool | None = None
    init_lora_weights: bool | str = True
    loftq_config: _LoftqKeys | None = None
    modules_to_save: list[str] | None = None
    rank_pattern: dict[re.Pattern[str], NonNegativeInt] | None = None
    alpha_pattern: dict[re.Pattern[str], Alpha] | None = None
    trainable_token_indices: Tokens | dict[str, Tokens] | None = None


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Return the config of the adapter in `folder`, with PEFT's default rank and alpha. A bad value is refused."""
    file = folder / ADAPTER_CONFIG
    config = DEFAULTS | read_object(file)
    keys = _LoraKeys if config.get("peft_type") == "LORA" else _Keys
    try:
        keys.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        found = f"{key}: {json.dumps(config[key])} ({problem['msg']})" if key in config else f"no {key}"
        raise InputError(f"{file} has {found}; correct it, or save the adapter again with PEFT") from None
    return config


def largest_rank(config: dict[str, Any]) -> int:
    """Return the largest rank of an adapter's layers, which a `rank_pattern` may give ranks of their own."""
    return int(max([config["r"], *(config.get("rank_pattern") or {}).values()]))
