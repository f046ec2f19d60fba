"""What each rank would otherwise do for itself. The server that forks them imports this."""

import gc
import importlib

import torch
from transformers import LlamaConfig
from transformers.conversion_mapping import get_model_conversion_mapping

import shortcuts
import treadle
from families import FAMILIES
from treadle.models.stock import skeleton
from treadle.runtime.extras import import_bitsandbytes

torch.set_num_threads(1)  # a pool of threads does not survive a fork
shortcuts.install()
import_bitsandbytes()
for name in (
    "peft",
    "treadle.api.train",
    "treadle.training.rank",
    *(
        f"transformers.models.{f}.modeling_{f}"
        for f in (*(f.removesuffix("_text") for f in FAMILIES), "phi", "glm4_moe")
    ),
):
    importlib.import_module(name)
get_model_conversion_mapping(skeleton(LlamaConfig(num_hidden_layers=1), False))  # it compiles a thousand patterns
treadle.load_recipe({"model": {"name": "m"}, "data": {"train": "d"}})
gc.freeze()
