"""The families whose stock code takes eval mode to mean inference. DPO and GRPO train in it, without dropout."""

from typing import Any

from torch import nn

# None of these modules has dropout of its own. In eval mode:
#   RWKV divides the weights of its later layers in place, and they would be trained, sent and saved like that.
#   xLSTM cuts a long row into pieces, and runs those without gradients.
ALWAYS_TRAINING = ("RwkvModel", "xLSTMModel", "xLSTMForCausalLM")


def avoid_inference_shortcuts(model: nn.Module) -> None:
    """Make those modules run their training code in either mode. Their children still follow the mode."""
    for module in model.modules():
        if type(module).__name__ in ALWAYS_TRAINING:
            module.register_forward_pre_hook(_set_training)


def _set_training(module: nn.Module, args: tuple[Any, ...]) -> None:
    module.training = True
