"""Each family against the stock eager model on unpacked samples: under every kernel, with LoRA, and on two ranks."""

import functools
import typing

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoProcessor

import families
import own_loop
import plain
import plain_media
import ranks
import tiny
import tiny_media
import treadle
from treadle.kernels import linear
from treadle.kernels.slots import PLATFORMS, Kernels, missing_requirement
from treadle.recipe.sections.hardware import KernelSettings

# Read from the settings, so that a new entry is tested as soon as it can be asked for.
ENTRIES = {
    slot: [entry for entry in typing.get_args(KernelSettings.model_fields[slot].annotation) if entry != "auto"]
    for slot in Kernels.__annotations__
}
CPU = torch.device("cpu")
# The processor decides which is first.
ENTRIES["linear"].sort(key=list(linear.unsupported_reasons(CPU, torch.float32)).index)


def choices(family):
    """Every attention that it can have, each beside another entry of every other slot, until all have had a turn."""
    own, usable = families.FAMILIES[family], {}
    for slot, entries in ENTRIES.items():
        # The others are in tests/gpu.
        entries = [entry for entry in entries if entry not in PLATFORMS or not missing_requirement(entry, CPU)]
        lacks = own.get(slot) is False
        usable[slot] = (
            ["reference"] if lacks else entries[entries.index(own[slot]) :] if slot == "attention" else entries
        )
    turns = range(max(map(len, usable.values())))
    return [{slot: entries[turn % len(entries)] for slot, entries in usable.items()} for turn in turns]


@pytest.fixture(scope="module")
def expected(tiny_model):
    @functools.cache
    def history(family):
        rows = families.rows(family)
        return plain_media.train(plain.load(tiny_model(family)), tiny_model(family), [rows[:3], rows[3:]])

    return history


@pytest.fixture
def recipe_for(make_recipe, media):
    def make(family, model=None, **sections):
        usual = {"batch": {"rows": 3}, "train": {"steps": 2}, "moe": {"counts": "exact"}, "data": {"workers": 0}}
        sections = {name: usual.get(name, {}) | sections.get(name, {}) for name in usual | sections}
        return make_recipe(model or family, families.rows(family), media={"dir": str(media)}, **sections)

    return make


def ids(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else value


@pytest.mark.parametrize(("family", "kernels"), [(f, k) for f in families.FAMILIES for k in choices(f)], ids=ids)
def test_two_steps_equal_the_stock_model(family, kernels, recipe_for, expected, capsys):
    """The kernels that `auto` picks get a whole run."""
    best = kernels == choices(family)[0]
    recompute = "full" if kernels["attention"] == "reference" else "none"
    recipe = recipe_for(family, kernels={} if best else kernels, train={"recompute": recompute})
    rows = families.rows(family)
    found = plain.history(treadle.train(recipe).folder) if best else own_loop.train(recipe, [rows[:3], rows[3:]])
    assert ", ".join(f"{slot} {entry}" for slot, entry in kernels.items()) in capsys.readouterr().out
    plain.assert_same(found, expected(family))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_bf16_is_close_to_the_stock_model(family, recipe_for, tiny_model):
    # Rounding flips a near tie between experts, in stock transformers too. One that picks them all shows the rounding.
    every = {"num_experts_per_tok": 4} if families.FAMILIES[family]["experts"] else {}
    model = tiny_model(family, **tiny.EVERY_EXPERT.get(family, every))
    steps = [families.rows(family)[:3]]
    (row,) = own_loop.train(recipe_for(family, model, train={"precision": "bf16"}), steps).metrics
    stock = plain_media.train(plain.load(model), model, steps)
    assert row["loss"] != pytest.approx(stock.losses[0], rel=1e-7)
    assert row["loss"] == pytest.approx(stock.losses[0], rel=0.01)
    assert row["grad_norm"] == pytest.approx(stock.norms[0], rel=0.03)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_lora_equals_stock_peft_and_merges(family, recipe_for, tiny_model, tmp_path):
    targets = ["all-linear", *["experts"] * families.FAMILIES[family]["experts"]]
    result = treadle.train(recipe_for(family, lora={"rank": 3, "alpha": 12, "targets": targets}))
    base, rows = tiny_model(family), families.rows(family)
    first = treadle.export(result.folder, tmp_path / "first", step=1)
    stock = plain_media.train(plain.with_adapter(base, first), base, [rows[3:]])
    assert result.metrics[1]["loss"] == pytest.approx(stock.losses[0], rel=1e-5)
    assert result.metrics[1]["grad_norm"] == pytest.approx(stock.norms[0], rel=1e-4)
    moved = {
        name for name, weight in plain.saved(result.folder, 2, "model/").items() if "lora_B" in name and weight.any()
    }
    assert len(moved) == sum("lora_B" in name for name in stock.grads[0])
    assert any("experts.down_proj" in name for name in moved) == ("experts" in targets)
    assert any("vis" in name or "audio" in name for name in moved) == bool(families.takes(family))

    merged, inputs = treadle.export(result.folder, tmp_path / "merged", merge=True), plain_media.encoded(base, rows[3])
    found, adapted = (
        plain_media.log_probs(m, inputs)[0] for m in (plain.load(merged), plain.with_adapter(base, result.model))
    )
    torch.testing.assert_close(found, adapted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_two_ranks_and_their_export(family, recipe_for, expected, tiny_model):
    """With a pack for each row, one rank's has media while the other's has none, or no row at all."""
    lean = {"reshard_after_forward": True, "reduce_every": "pack"}
    recipes = [
        recipe_for(family, parallel=layout | lean, batch={"micro_tokens": 1 if "shard" in layout else 999})
        for layout in families.layouts(family)
    ]
    runs, _ = ranks.run(2, ranks.train_each, recipes)
    for run in runs:
        plain.assert_same(plain.history(run), expected(family))
    source, export = tiny_model(family), runs[0] / "model"
    plain.assert_close(plain.load(export).state_dict(), expected(family).weights, 1e-5)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, export))
    assert {name: tensor.shape for name, tensor in after.items()} == {name: t.shape for name, t in before.items()}
    assert all(torch.equal(after[name], before[name]) for name in before if name.startswith("talker"))
    assert {file.name for file in source.iterdir()} <= {file.name for file in export.iterdir()}
    if families.takes(family):
        assert AutoProcessor.from_pretrained(export).to_dict() == AutoProcessor.from_pretrained(source).to_dict()


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_change_to_one_sample_leaves_its_neighbours_alone(family, make_recipe, media, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "treadle.objectives.sft.Sft.terms",
        lambda self, pack, head: (
            seen.append((pack, head.logits(slice(None)))) or {"cross_entropy": head.cross_entropy(pack.weights)}
        ),
    )
    if families.takes(family):
        first = [tiny_media.asking(family, "What?", "A rather long answer", which) for which in (0, 1)]
        rest = [tiny_media.asking(family, "", "B", 2), tiny_media.row("Hi", "C")]
    else:
        first, rest = [{"input_ids": [*range(9, 48), token, 5]} for token in (6, 7)], tiny.token_rows(2)
        first = [row | {"labels": row["input_ids"]} for row in first]
    sections = {"optimizer": {"lr": 0}, "media": {"dir": str(media)}, "data": {"workers": 0}}
    own_loop.train(make_recipe(family, **sections), [[row, *rest] for row in first])
    (pack, one), (_, other) = seen
    assert len(pack.samples) == 3
    changed = (one - other).abs().amax(1) > 1e-5
    assert set(pack.owners[changed].tolist()) == {max(range(3), key=lambda index: pack.samples[index].trained)}
