"""Under an adapter, a base that is stored in 4 bits keeps its own codes and scales."""

import json

import pytest
import torch
from safetensors.torch import load_file

import families
import plain
import plain_nf4
import quantised
import ranks
import treadle
from plain_nf4 import assert_equals_stock_peft
from treadle.kernels.four_bit import decoding
from treadle.models.weights.four_bit import reading
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError
from treadle.sampling.loading import load_model
from treadle.training.inputs.run_inputs import RunInputs

SIZES = {
    "qwen2": {"hidden_size": 128, "intermediate_size": 640, "num_hidden_layers": 1},
    "qwen3_moe": {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 448, "num_hidden_layers": 1},
    "gpt_oss": {"intermediate_size": 96},
}
BOTH = ["all-linear", "experts"]
TOKENS = torch.arange(3, 30)[None]


@pytest.fixture
def saved(tiny_model, tmp_path):
    return lambda kind, family: quantised.save(kind, tiny_model(family, **SIZES[family]), tmp_path)


def recipe_of(make_recipe, source, lora, **sections):
    return make_recipe(source, lora={"rank": 3, **lora}, moe={"balance_loss": 0}, train={"steps": 2}, **sections)


@pytest.mark.parametrize(
    ("kind", "family", "most_bits"),
    [
        ("nf4", "qwen3_moe", 4.5),
        ("nf4", "qwen2", 4.5),
        ("fp4", "qwen2", 4.5),
        ("mxfp4", "gpt_oss", 4.25),
        ("nvfp4", "qwen3_moe", 4.75),
        ("nvfp4", "gpt_oss", 5),
        ("ct-w4a16-zeros", "qwen3_moe", 5.3),  # the files have an fp32 scale for every 32 weights
        ("ct-nvfp4", "qwen2", 4.75),
        ("ct-mxfp4", "qwen2", 4.25),
    ],
)
def test_each_weight_is_held_with_the_librarys_values(kind, family, most_bits, saved, monkeypatch):
    monkeypatch.setattr(reading, "BAND", 5000)
    packed, wide = saved(kind, family)
    source = SourceModel.open(ModelSettings(name=str(packed))).prepared((), FrozenBase(quantize=True))
    widened = source.load_whole(torch.float32)  # as full tuning and a merge read it
    expected = plain.load(wide)
    assert source.packed.keys() == source.stored_grids.keys() != set()
    for name, weight in source.packed.items():
        values = expected.get_parameter(name).data
        values = values.mT if weight.transposed else values
        rows = torch.empty(*values.shape[:-1], weight.layout.row_bytes, dtype=torch.uint8)
        source.fill([(name, rows, (0,) * rows.ndim)])
        blocks = slice(0, weight.layout.blocks)
        decoded = decoding.reference(rows.view(-1, *rows.shape[-2:]), weight.layout, blocks, torch.float32, None)
        torch.testing.assert_close(decoded.view(values.shape), values, rtol=3e-7, atol=0)
        read = widened.get_parameter(name)
        assert torch.equal(decoded.view(values.shape), read.mT if weight.transposed else read)
        assert 8 * rows.nbytes / values.numel() <= most_bits


@pytest.mark.parametrize(
    ("kind", "family", "lora", "layout"),
    [
        ("mxfp4", "gpt_oss", {"targets": BOTH, "quantize": "nf4"}, {"expert": 2}),
        ("nf4", "qwen3_moe", {"targets": BOTH}, {"tensor": 2}),
        pytest.param("nf4", "qwen2", {}, {"tensor": 2}, marks=pytest.mark.extended),
        pytest.param("nvfp4", "qwen2", {}, {"tensor": 2}, marks=pytest.mark.extended),
        pytest.param("ct-w4a16-zeros", "qwen3_moe", {}, {"shard": 2}, marks=pytest.mark.extended),
    ],
    ids=["mxfp4", "nf4", "nested", "nvfp4", "w4a16"],
)
def test_it_trains_and_generates_as_stock_peft_on_the_decoded_weights(
    kind, family, lora, layout, saved, make_recipe, steps, tmp_path
):
    packed, wide = saved(kind, family)
    recipe = recipe_of(make_recipe, packed, lora, parallel=layout)
    ranks.train(2, recipe)
    run = recipe["output"]["dir"]
    assert_equals_stock_peft(run, wide, steps, tmp_path)
    adapter = tmp_path / run / "model"
    for folder, expected in ((adapter, plain.with_adapter(wide, adapter)), (packed, plain.load(wide))):
        loaded = load_model(folder, False, torch.device("cpu"), "fp32").model
        torch.testing.assert_close(loaded(TOKENS).logits, expected(TOKENS).logits, rtol=1e-5, atol=1e-5)
        assert {w.dtype for name, w in loaded.named_parameters() if name.endswith("down_proj")} <= {torch.uint8}
        assert any(weight.dtype == torch.uint8 for weight in loaded.parameters())


def test_lora_quantize_adds_only_the_experts_that_bitsandbytes_left(
    tiny_model, make_recipe, steps, tmp_path, monkeypatch, capsys
):
    is_quantised = quantised.is_quantised
    monkeypatch.setattr(quantised, "is_quantised", lambda *args: is_quantised(*args) and "experts" not in args[1])
    packed, wide = quantised.save("nf4", tiny_model("qwen3_moe", **SIZES["qwen3_moe"]), tmp_path)
    treadle.train(recipe_of(make_recipe, packed, {}))
    said = " ".join(capsys.readouterr().out.split())
    assert "3 weights stay in nf4, as stored; not quantised: k_proj, experts.gate_up_proj, experts.down_proj" in said
    assert "lora.quantize: nf4 would quantise the experts too" in said

    result = treadle.train(recipe_of(make_recipe, packed, {"quantize": "nf4"}))
    assert "as stored; 2 weights are in nf4; not quantised: k_proj;" in " ".join(capsys.readouterr().out.split())
    base = plain_nf4.dequantised(wide, tmp_path / "base", r"experts\.\w+_proj$")
    assert_equals_stock_peft(result.folder, base, steps, tmp_path)


@pytest.mark.parametrize("lora", [{"dora": True}, {"targets": ["q_proj"], "modules_to_save": ["mlp"]}], ids=str)
def test_weights_that_are_needed_as_plain_tensors_are_widened(lora, saved, make_recipe, capsys):
    packed, wide = saved("nvfp4", "qwen2")
    found = treadle.train(recipe_of(make_recipe, packed, lora))
    assert "widened, as they are needed as plain tensors: " in " ".join(capsys.readouterr().out.split())
    expected = treadle.train(recipe_of(make_recipe, wide, lora))
    plain.assert_close(*(load_file(run.model / "adapter_model.safetensors") for run in (found, expected)), 1e-4)
    loaded = load_model(found.model, False, torch.device("cpu"), "fp32").model
    stock = plain.with_adapter(wide, found.model)
    torch.testing.assert_close(loaded(TOKENS).logits, stock(TOKENS).logits, rtol=1e-5, atol=1e-5)


def test_a_teacher_stays_packed_and_is_planned_so(saved, make_recipe):
    packed, wide = saved("nvfp4", "qwen2")
    recipes = [make_recipe("qwen2", objective={"name": "distill", "teacher": str(path)}) for path in (packed, wide)]
    teacher = RunInputs.read(treadle.load_recipe(recipes[0])).other
    saving = sum(
        teacher.architecture.get_parameter(name).numel() * (4 - weight.layout.row_bytes / weight.layout.inputs)
        for name, weight in teacher.packed.items()
    )
    small, large = (treadle.plan(recipe)["memory_mb"]["reference model"] for recipe in recipes)
    assert large - small == pytest.approx(saving / 2**20, abs=0.11)
    assert saving > 2**19


def test_the_reference_of_full_tuning_stays_packed_and_starts_equal(saved, make_rl):
    packed, _ = saved("mxfp4", "gpt_oss")
    recipe = make_rl(packed, objective={"beta": 0.1}, train={"steps": 1})
    assert treadle.train(recipe).metrics[0]["kl"] == pytest.approx(0, abs=1e-9)
    memory = treadle.plan(recipe)["memory_mb"]
    assert memory["reference model"] < 0.7 * memory["weights"]


def test_scales_that_the_layout_cannot_hold_are_refused(saved, make_recipe):
    packed, _ = saved("nf4", "qwen2")

    def give_each_scale_a_factor(tensors):
        key = "model.layers.0.mlp.down_proj.weight"
        state = json.loads(tensors[f"{key}.quant_state.bitsandbytes__nf4"].numpy().tobytes()) | {"nested_blocksize": 1}
        tensors[f"{key}.quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode())).byte()
        tensors[f"{key}.nested_absmax"] = torch.rand(len(tensors[f"{key}.absmax"]))

    quantised.edit_tensors(packed, give_each_scale_a_factor)
    with pytest.raises(InputError, match="nf4 scales are quantised in a way that treadle cannot hold"):
        treadle.train(recipe_of(make_recipe, packed, {}))


@pytest.mark.parametrize("kind", ["mxfp4", "lora.quantize"])
def test_verify_holds_the_base_in_4_bits_and_sees_a_wrong_code(kind, saved, make_recipe, monkeypatch):
    packed, wide = saved("mxfp4", "gpt_oss")
    lora = {"targets": BOTH, "quantize": None if kind == "mxfp4" else "nf4"}
    recipe = recipe_of(make_recipe, packed if kind == "mxfp4" else wide, lora)
    checks = {check["name"]: check for check in treadle.verify(recipe)}
    assert "weights are held in 4 bits" in checks["parity"]["detail"]
    assert "fail" not in {check["status"] for check in checks.values()}, checks

    pack = reading.RowLayout.pack
    monkeypatch.setattr(reading.RowLayout, "pack", lambda layout, codes, *rest: pack(layout, codes ^ 1, *rest))
    assert next(check for check in treadle.verify(recipe) if check["name"] == "parity")["status"] == "fail"


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
def test_towers_that_are_stored_in_4_bits_stay_so(family, tiny_model, make_recipe, media, tmp_path):
    packed, wide = quantised.save("nvfp4", tiny_model(family), tmp_path)
    source = SourceModel.open(ModelSettings(name=str(packed))).as_frozen()
    assert any("vis" in name for name in source.packed)
    sections = {"lora": {"rank": 3}, "media": {"dir": str(media)}, "batch": {"rows": 3}, "train": {"steps": 2}}
    recipes = [make_recipe(folder, families.rows(family), **sections) for folder in (packed, wide)]
    ranks.train(2, recipes[0])
    plain.assert_same(plain.history(recipes[0]["output"]["dir"]), plain.history(treadle.train(recipes[1]).folder))
