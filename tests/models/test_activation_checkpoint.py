"""What a checkpointed layer leaves on the device, and what its recomputation restores."""

from unittest import mock

import pytest
import torch

import fake_gpu
from fake_gpu import training
from treadle.models.replacements.activation_checkpoint import run_checkpointed
from treadle.models.stock import layers_of


def memory_before_each_layer(recipe):
    levels = []
    with (
        mock.patch.object(training.FakeModel, "_measure", return_value=None),
        training.open_trainer(recipe) as trainer,
    ):
        for layer in layers_of(trainer.policy.model.network.model):
            layer.register_forward_pre_hook(lambda *_: levels.append(torch.cuda.memory_allocated()))
        training.take_step(trainer, fake_gpu.token_rows([64]))
    return levels


def test_a_recomputed_layer_leaves_no_bf16_copy_of_its_weights(tmp_path):
    model = fake_gpu.model_folder(tmp_path, "llama-8b", num_hidden_layers=2)
    recipe = {"model": {"name": model}, "train": {"recompute": "full"}, "batch": {"micro_tokens": 64}}
    first, second = fake_gpu.call(memory_before_each_layer, recipe)
    assert second - first == 64 * 4096 * 2  # the first layer's output


def restored_generators(mode):
    """Return how often a recomputation sets the state of the device's generator."""
    x = torch.ones(4, device="cuda", requires_grad=True)
    with (
        mock.patch.object(torch.cuda, "_initialized", True),
        mock.patch.object(torch.cuda, "set_rng_state") as set_rng_state,
    ):
        output = run_checkpointed(mode, lambda cache, hidden_states: hidden_states.sin(), cache=None, hidden_states=x)
        output.sum().backward()
    return set_rng_state.call_count


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_dropout_is_replayed_on_a_gpu_in_a_layer_that_is_called_by_keyword(mode):
    assert fake_gpu.call(restored_generators, mode) == 2  # to the forward pass's state, and back
