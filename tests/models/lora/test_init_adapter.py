"""A run that starts from a PEFT adapter computes what stock PEFT computes with it, and so do its exports."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.utils.loftq_utils import loftq_init

import plain
import ranks
import tiny
import treadle

pytestmark = pytest.mark.llama_layers(2)

ROWS = tiny.token_rows(5)
LORA = {"rank": 4, "alpha": 8}


def peft_adapter(base, folder, **options):
    """Save an adapter that has moved from its first values."""
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options}
    model = get_peft_model(plain.load(base), LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@torch.no_grad()
def loss_of(model):
    return model(**plain.padded(ROWS)).loss.item()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"init_lora_weights": "pissa"}),
        ("qwen2", {"init_lora_weights": "olora", "use_dora": True}),
        ("gpt2", {"init_lora_weights": "pissa", "fan_in_fan_out": True}),
        ("qwen2", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}}),  # as after EVA
        ("qwen2", {"trainable_token_indices": [9, 5]}),
    ],
    ids=str,
)
def test_the_start_the_export_and_the_merge_are_stock_pefts(family, options, make_recipe, tiny_model, tmp_path):
    base = tiny_model(family)
    adapter = peft_adapter(base, tmp_path / "adapter", **options)
    lora = LORA | {"init": str(adapter), "dora": options.get("use_dora", False)}
    result = treadle.train(make_recipe(family, ROWS, lora=lora, train={"steps": 2}))
    losses = [row["loss"] for row in result.metrics]
    assert losses[0] == pytest.approx(loss_of(plain.with_adapter(base, adapter)), rel=1e-5)

    exported = plain.with_adapter(base, treadle.export(result.folder, tmp_path / "first", step=1))
    merged = plain.load(treadle.export(result.folder, tmp_path / "merged", step=1, merge=True))
    assert [loss_of(exported), loss_of(merged)] == pytest.approx([losses[1]] * 2, rel=1e-5)


def test_the_changed_base_is_split_over_ranks_and_kept_on_a_resume(make_recipe, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("qwen2"), tmp_path / "adapter", init_lora_weights="pissa")
    expected = loss_of(plain.with_adapter(tiny_model("qwen2"), adapter))
    edit_config(adapter, init_lora_weights="pissa_niter_16")  # PEFT's random estimates of the same SVD
    recipe = make_recipe("qwen2", ROWS, lora=LORA | {"init": str(adapter)}, parallel={"tensor": 2})
    ranks.train(2, recipe)
    losses = [row["loss"] for row in plain.metrics(recipe["output"]["dir"])]
    assert losses[0] == pytest.approx(expected, rel=1e-5)

    shutil.rmtree(adapter)
    ignored = shutil.ignore_patterns("step-[23]", "model")
    again = shutil.copytree(recipe["output"]["dir"], tmp_path / "again", ignore=ignored)
    resumed = treadle.train(recipe, [f"output.dir={again}", "parallel.tensor=1"])
    assert [row["loss"] for row in resumed.metrics] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(("bits", "iterations"), [(4, 2), (8, 1)])
def test_loftq_quantises_the_base_as_peft_does(bits, iterations, make_recipe, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("qwen2"), tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    model = plain.with_adapter(tiny_model("qwen2"), adapter)
    for name, weight in model.named_parameters():
        if name.endswith("base_layer.weight"):  # PEFT's config wants scipy, which the function does not
            weight.data = loftq_init(weight.data, bits, 4, iterations)[0]
    loftq = {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": bits, "loftq_iter": iterations}}
    edit_config(adapter, **loftq)
    lora = LORA | {"init": str(adapter), "targets": ["q_proj", "down_proj"]}
    result = treadle.train(make_recipe("qwen2", ROWS, lora=lora, train={"steps": 1}))
    assert result.metrics[0]["loss"] == pytest.approx(loss_of(model), rel=2e-6)
    assert loftq.items() <= json.loads((result.model / "adapter_config.json").read_text()).items()


@pytest.mark.parametrize(
    ("changes", "lora", "message"),
    [
        ({"init_lora_weights": "corda"}, {}, "made with corda.*convert it to plain LoRA"),
        ({"init_lora_weights": "pissa"}, {"quantize": "nf4"}, r"cannot be used with lora\.quantize\. Remove that key"),
        ({"alora_invocation_tokens": [3]}, {}, "uses alora_invocation_tokens"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(
    changes, lora, message, make_recipe, tiny_model, tmp_path
):
    adapter = peft_adapter(tiny_model("qwen2"), tmp_path / "adapter")
    edit_config(adapter, **changes)
    with pytest.raises(treadle.InputError, match=rf"^lora\.init: .*{message}"):
        treadle.train(make_recipe("qwen2", lora=LORA | lora | {"init": str(adapter)}))


def test_an_adapter_that_peft_has_converted_or_merged_starts_where_it_was(make_recipe, tiny_model, tmp_path):
    config = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", init_lora_weights="pissa")
    model = get_peft_model(plain.load(tiny_model("qwen2")), config)
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    config.init_lora_weights = "pissa"
    for weight in model.parameters():
        weight.data *= 1.2 if weight.requires_grad else 1
    expected = loss_of(model)
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    merged = tiny.save(model.merge_and_unload(), tmp_path / "merged")
    for source, lora in (("qwen2", LORA | {"init": str(tmp_path / "plain")}), (merged, LORA)):
        result = treadle.train(make_recipe(source, ROWS, lora=lora, train={"steps": 1}))
        assert result.metrics[0]["loss"] == pytest.approx(expected, rel=1e-5)
