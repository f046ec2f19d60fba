"""`model.config`: what it makes of a config, and what it refuses."""

import json
import shutil

import pytest
from transformers import AutoConfig

from treadle import InputError, hub
from treadle.recipe.sections.model import ModelSettings

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
THETA = 123456.0


def config_of(folder, overrides):
    return hub.model_config(ModelSettings(name=str(folder), config=overrides))


def as_exported(folder, overrides, out):
    """What stock transformers reads from the JSON that an export gets."""
    out.mkdir(exist_ok=True)
    (out / "config.json").write_text(json.dumps(hub.config_json(folder, False, overrides)))
    return AutoConfig.from_pretrained(out)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": THETA}},
        {"rope_theta": THETA, "rope_scaling": None},
        {"rope_theta": THETA, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    ],
)
def test_rope_scaling_keeps_the_models_theta_in_every_spelling(key, stored, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **stored}))
    for overrides, expected in [
        ({key: YARN}, YARN | {"rope_theta": THETA}),
        ({"rope_theta": 5, key: YARN}, YARN | {"rope_theta": 5}),
        ({key: None}, {"rope_type": "default", "rope_theta": THETA}),
    ]:
        assert config_of(tmp_path, overrides).rope_parameters == expected
        assert as_exported(tmp_path, overrides, tmp_path / "out").rope_parameters == expected


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen2_5_omni"])
def test_keys_of_the_language_model_reach_it_among_towers(family, tiny_model):
    before = config_of(tiny_model(family), {}).get_text_config()
    after = config_of(tiny_model(family), {"rope_scaling": YARN, "attention_dropout": 0.25}).get_text_config()
    assert after.attention_dropout == 0.25
    assert after.rope_parameters["mrope_section"] == before.rope_parameters["mrope_section"]
    assert YARN.items() <= after.rope_parameters.items()


def test_llada2_takes_its_own_keys(llada2):
    assert config_of(llada2, {"max_position_embeddings": 4096}).max_position_embeddings == 4096
    with pytest.raises(InputError, match=r"model\.config has score_function: 'softmax', and only 'sigmoid'"):
        config_of(llada2, {"score_function": "softmax"})
    config_of(llada2, {"score_function": "sigmoid"})


def test_random_weights_have_the_overridden_shape(tiny_model, tmp_path):
    shutil.copy(tiny_model("qwen2") / "config.json", tmp_path)
    for width in (32, 48):
        settings = ModelSettings(name=str(tmp_path), init_seed=0, config={"intermediate_size": width})
        assert AutoConfig.from_pretrained(hub.fetch(settings, weights=True)).intermediate_size == width


@pytest.mark.parametrize(
    ("family", "wrong", "message", "advised"),
    [
        ("qwen2", {"rms_norm_esp": 0.1}, r"rms_norm_esp: .* did you mean rms_norm_eps\?", {"rms_norm_eps": 0.1}),
        ("qwen2", {"attention_dropout": "high"}, "attention_dropout: should be a number", {"attention_dropout": 0}),
        ("qwen2", {"use_cache": 1}, "use_cache: should be true or false", {"use_cache": True}),
        ("qwen2", {"vocab_size": 259.5}, "vocab_size.*int", {"vocab_size": 259}),
        ("qwen2", {"model_type": "llama"}, "model_type cannot be overridden", {}),
        ("qwen2", {"rope_scaling": "yarn"}, "rope_scaling: should be a mapping", {"rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": {"type": "yarm"}}, "rope_type: should be one of .*yarn", {"rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": {"type": "yarn"}}, "rope_scaling.*factor", {"rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": YARN | {"facter": 2}}, r"facter: .* mean factor\?", {"rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": YARN | {"factor": 0.5}}, "factor: should be at least 1", {"rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": {"factor": 2}}, "factor has no effect without a rope_type", {"rope_scaling": YARN}),
        (
            "qwen2",
            {"sliding_window": 8},
            r"sliding_window has no effect.*use_sliding_window: true",
            {"sliding_window": 8, "use_sliding_window": True},
        ),
        (
            "gemma3_text",
            {"rope_scaling": YARN},
            r"model\.config\.rope_parameters, under .*full_attention",
            {"rope_parameters": {"full_attention": YARN}},
        ),
    ],
)
def test_a_key_that_would_not_do_what_it_says_is_refused(family, wrong, message, advised, tiny_model):
    with pytest.raises(InputError, match=rf"^model\.config.*{message}"):
        config_of(tiny_model(family), wrong)
    config_of(tiny_model(family), advised)
