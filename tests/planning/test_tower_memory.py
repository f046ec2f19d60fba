"""The estimate of the towers' activations, against the bytes that stock blocks save for their backward pass."""

import pytest
import torch
from transformers import AutoConfig

import plain
import plain_media
import tiny_media
from treadle.models.stock import tower_blocks
from treadle.planning.tower_memory import patches_per_token, tower_activations


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "llama4", "glm4v", "internvl", "qwen2_vl"])
def test_patches_for_each_token_are_those_that_the_blocks_see(family, tiny_model):
    model = plain.load(tiny_model(family))
    inputs = plain_media.encoded(tiny_model(family), tiny_media.asking(family, "What?", "Noise"))
    seen = []
    tower_blocks(model)[0].register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(args[0] if args else kwargs["hidden_state"]), with_kwargs=True
    )
    plain_media.log_probs(model, inputs)
    tokens = int((inputs["input_ids"] == model.config.image_token_id).sum())
    patches = seen[0].numel() / seen[0].shape[-1]
    assert tokens * patches_per_token(model.config) == pytest.approx(patches, rel=0.25)  # a class token, or padding


def test_the_real_gemma_3_pools_sixteen_patches():
    assert patches_per_token(AutoConfig.for_model("gemma3", vision_config={"image_size": 896, "patch_size": 14})) == 16


def test_a_convolutional_tower_is_estimated_within_a_factor_of_two(tiny_model):
    model = plain.load(tiny_model("gemma3n"))
    model.model.audio_tower.requires_grad_(False)
    tower = model.model.vision_tower.timm_model
    stem = tower.bn1(tower.conv_stem(torch.zeros(1, 3, 768, 768)))
    saved = {}

    def note(tensor):
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        tower.blocks(stem)
    estimate, _ = tower_activations(model, model.config.vision_soft_tokens_per_image, "none", torch.float32)
    assert 0.5 < estimate / sum(saved.values()) < 2
