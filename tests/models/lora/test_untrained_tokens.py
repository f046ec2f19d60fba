"""Under LoRA, the rows of special tokens that the base model never learned are found and trained."""

import json

import pytest
import torch

import plain
import tiny
import treadle

START, STOP = 1, 2
ROWS = [{"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]}]


def base_model(family, folder, damage):
    model = tiny.build(family, pad_token_id=None, num_hidden_layers=1)
    with torch.no_grad():
        damage(model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    return tiny.save(model, folder)


def copies_in_the_head(embedding, head):
    twins = [STOP, *range(230, 251)]
    head[twins] = head[STOP] + 1e-3 * torch.randn(len(twins), head.shape[1])


def zero_in_the_embedding(embedding, head):
    embedding[START] = 0


def trained_rows(adapter):
    given = json.loads((adapter / "adapter_config.json").read_text())["trainable_token_indices"]
    return sorted({token for tokens in (given or {}).values() for token in tokens})


@torch.no_grad()
def chance_of_stopping(model):
    tokens = tiny.tokenizer().apply_chat_template(ROWS[0]["messages"], return_tensors="pt")["input_ids"]
    assert tokens[0, -2] == STOP
    return model(tokens).logits[0, -3].softmax(-1)[STOP].item()


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["tied", "untied"])
def test_a_stop_token_with_copies_is_learned(family, make_recipe, tmp_path):
    base = base_model(family, tmp_path / "base", copies_in_the_head)
    sections = {"batch": {"rows": 1}, "output": {"save_every": None}}
    result = treadle.train(make_recipe(base, ROWS, lora={}, optimizer={"eps": 1e-8}, train={"steps": 25}, **sections))
    merged = treadle.export(result.folder, tmp_path / "merged", merge=True)
    chance = chance_of_stopping(plain.with_adapter(base, result.model))
    assert chance > 0.9
    assert chance_of_stopping(plain.load(merged)) == pytest.approx(chance, rel=1e-4)
    assert treadle.generate(result.folder, "ping") == "pong"

    # The next stage keeps the row, though its own rows never use the token.
    onward = make_recipe(base, lora={"init": str(result.model)}, optimizer={"lr": 0}, train={"steps": 1})
    assert chance_of_stopping(plain.with_adapter(base, treadle.train(onward).model)) == chance


@pytest.mark.parametrize(
    ("damage", "lora", "expected"),
    [
        (zero_in_the_embedding, {}, [START]),
        (copies_in_the_head, {"untrained_tokens": "freeze"}, []),
        (lambda embedding, head: None, {}, []),
    ],
    ids=["zero", "freeze", "all trained"],
)
def test_which_rows_are_trained(damage, lora, expected, make_recipe, tmp_path):
    base = base_model("qwen2", tmp_path / "base", damage)
    assert trained_rows(treadle.train(make_recipe(base, ROWS, lora=lora, train={"steps": 1})).model) == expected
