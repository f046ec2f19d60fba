"""Invariants 2 and 6, and 1 across pack sizes: `treadle.train` against a plain transformers loop."""

import pytest
import torch

import families
import own_loop
import plain
import tiny
import treadle

ATTENTION = {"falcon": "stock"}


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in families.FAMILIES])
def test_an_unlisted_family_trains_like_stock_transformers(family, make_recipe, tiny_model, steps, capsys):
    result = treadle.train(make_recipe(family, moe={"counts": "exact"}))
    expected = plain.train(plain.load(tiny_model(family)), steps, balance=family in tiny.BALANCED)
    assert min(expected.norms) > plain.ADAM["clip"] or family == "cohere"
    plain.assert_same(plain.history(result.folder), expected)
    plain.assert_close(plain.load(result.model).state_dict(), expected.weights, 1e-5)
    printed = capsys.readouterr().out
    assert f"attention {ATTENTION.get(family, families.USUAL['attention'])}," in printed
    assert "head chunked" in printed


@pytest.mark.parametrize(
    "sections",
    [
        {"batch": {"micro_tokens": 1}},
        {"batch": {"micro_tokens": 40}},
        {"train": {"recompute": "full"}, "batch": {"micro_tokens": 40}},
        {"train": {"recompute": "selective"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_speed_settings_leave_the_maths_alone(family, sections, make_recipe, tiny_model, steps):
    found = own_loop.train(make_recipe(family, moe={"counts": "exact"}, **sections), steps)
    plain.assert_same(found, plain.train(plain.load(tiny_model(family)), steps, balance=family in tiny.BALANCED))


@pytest.mark.parametrize(
    ("family", "recompute"), [("llama", "none"), ("llama", "full"), ("gpt2", "none"), ("deepseek_v3", "selective")]
)
def test_lora_trains_like_stock_peft(family, recompute, make_recipe, tiny_model, steps, tmp_path):
    lora = {"rank": 4, "alpha": 12}
    recipe = make_recipe(family, lora=lora, train={"recompute": recompute}, batch={"micro_tokens": 40})
    with treadle.Trainer(recipe) as trainer:
        start = trainer.export(tmp_path / "start")
    expected = plain.train(plain.with_adapter(tiny_model(family), start), steps)
    found = own_loop.train(recipe, steps)
    plain.assert_same(found, expected)
    assert found.weights.keys() == expected.weights.keys()
    assert all(weight.any() for weight in found.weights.values())


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen3_moe", "deepseek_v3"])
def test_bf16_compute_is_close_to_fp32(family, lora, make_recipe, tiny_model, steps):
    model = tiny_model(family, **tiny.EVERY_EXPERT.get(family, {}))
    more = {"lora": lora} if lora else {}
    low, high = (
        own_loop.train(make_recipe(model, train={"precision": precision}, **more), steps[:1]).metrics[0]
        for precision in ("bf16", "fp32")
    )
    assert low["loss"] != high["loss"]
    assert low["loss"] == pytest.approx(high["loss"], rel=0.01)
    assert low["grad_norm"] == pytest.approx(high["grad_norm"], rel=0.03)


def test_small_updates_survive_bf16_compute(make_recipe, tmp_path):
    model = tiny.build("qwen2").bfloat16()
    recipe = make_recipe(tiny.save(model, tmp_path / "bf16"), optimizer={"lr": 1e-5}, train={"precision": "bf16"})
    moved = plain.saved(treadle.train(recipe).folder, 3)["model/model.norm.weight"] - model.model.norm.weight.float()
    assert 1e-6 < moved.abs().max() < 1e-4  # bf16's own spacing near 1 is 4e-3


def test_a_sample_does_not_predict_its_neighbour(make_recipe):
    result = treadle.train(make_recipe(rows=[{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9, 10]}], train={"steps": 1}))
    assert (result.metrics[0]["tokens"], result.metrics[0]["trained_tokens"]) == (6, 4)


def test_short_rows_and_a_short_last_step_are_divided_by_what_the_step_holds(make_recipe, tiny_model):
    ids = list(range(10, 20))
    rows = [{"input_ids": ids, "labels": [-100] * 9 + ids[9:]}, {"input_ids": ids[::-1], "labels": ids[::-1]}]
    rows += tiny.token_rows(3)
    recipe = make_recipe(rows=rows, batch={"rows": 2, "micro_tokens": 1}, train={"steps": None, "epochs": 1})
    result = treadle.train(recipe)
    assert result.metrics[0]["trained_tokens"] == 10
    plain.assert_same(
        plain.history(result.folder), plain.train(plain.load(tiny_model()), [rows[:2], rows[2:4], rows[4:]])
    )


def test_chat_rows_train_on_the_answer_and_its_stop_token_with_their_weight(make_recipe, tiny_model):
    def chat(answer, **more):
        return {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": answer, **more}]}

    def summed_loss(answer):
        prompt = tiny.tokenizer().encode("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n")
        reply = tiny.tokenizer().encode(answer + "<|im_end|>")
        batch = plain.padded([{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}])
        return plain.load(tiny_model())(**batch).loss.item() * len(reply)

    row = treadle.train(make_recipe(rows=[chat("yes"), chat("maybe", weight=0.5)], train={"steps": 1})).metrics[0]
    assert row["trained_tokens"] == 10
    assert row["loss"] == pytest.approx((summed_loss("yes") + 0.5 * summed_loss("maybe")) / 10, rel=1e-5)


def test_held_out_loss_is_a_mean_over_all_tokens_and_changes_nothing(make_recipe, tmp_path):
    held_out = tiny.token_rows(7, seed=1)
    path = str(tiny.write_rows(tmp_path / "held.jsonl", held_out))
    split = {"batch": {"micro_tokens": 40}}
    result = treadle.train(make_recipe("qwen3_moe", data={"eval": path}, train={"eval_every": 2}, **split))
    assert ["eval/loss" in row for row in result.metrics] == [False, True, True]
    expected = plain.load(result.model)(**plain.padded(held_out)).loss.item()
    assert result.metrics[-1]["eval/loss"] == pytest.approx(expected, rel=1e-5)
    without = treadle.train(make_recipe("qwen3_moe", **split))
    torch.testing.assert_close(plain.saved(result.folder, 3), plain.saved(without.folder, 3), rtol=0, atol=0)


def test_rotary_tables_that_depend_on_length_keep_samples_apart(make_recipe, tmp_path, capsys):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
    folder = tiny.save(tiny.build("phi3", original_max_position_embeddings=16, rope_parameters=rope), tmp_path / "long")
    rows = [{"input_ids": list(range(3, n)), "labels": list(range(3, n))} for n in (15, 40)]
    loss = treadle.train(make_recipe(folder, rows, train={"steps": 1})).metrics[0]["loss"]
    short, long = (plain.load(folder)(**plain.padded([row])).loss.item() for row in rows)
    assert loss == pytest.approx((11 * short + 36 * long) / 47, rel=1e-5)
    assert "rotary table changes for samples over 16 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "sections", "message"),
    [
        (
            "llama",
            {"kernels": {"attention": "varlen"}},
            "kernels.attention: varlen cannot run here.*train.device: cuda",
        ),
        ("gemma2", {"kernels": {"attention": "sdpa"}}, "kernels.attention: sdpa cannot run here.*caps"),
        ("falcon", {"kernels": {"attention": "sdpa"}}, "cannot be packed"),
        ("gpt2", {"kernels": {"rms_norm": "fused"}}, "kernels.rms_norm: fused cannot run here"),
        ("gemma2", {"kernels": {"swiglu": "fused"}}, "kernels.swiglu: fused cannot run here"),
        ("llama", {"lora": {"targets": ["q_proj", "v_prj"]}}, "lora.targets: v_prj.*Did you mean v_proj"),
        ("mixtral", {"lora": {"targets": ["gate"]}}, "lora.targets: gate.*Routers cannot"),
        ("mixtral", {"lora": {"targets": ["up_proj"]}}, "lora.targets: up_proj.*Did you mean experts"),
        ("gpt_oss", {"train": {"recompute": "selective"}}, "train.recompute: this model changes its matmuls"),
        ("llama", {"moe": {"balance_loss": 0.1}}, "moe.balance_loss"),
        ("qwen3_moe", {"moe": {"bias_rate": 0.1}}, "moe.bias_rate"),
    ],
)
def test_what_the_model_cannot_do_is_refused_by_name(family, sections, message, make_recipe):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make_recipe(family, **sections))


def test_a_model_that_clamps_a_product_in_place_is_never_recomputed_selectively(
    make_recipe, tiny_model, steps, monkeypatch
):
    model = tiny_model("olmo", clip_qkv=0.5)
    with pytest.raises(treadle.InputError, match="in place"):
        treadle.train(make_recipe(model, train={"recompute": "selective"}))
    monkeypatch.setattr("treadle.parallel.devices.memory", lambda device, sharers: 1)
    plain.assert_same(plain.history(treadle.train(make_recipe(model)).folder), plain.train(plain.load(model), steps))
