"""Keys whose meaning shows only in the other tool's source: the tokens, the reference and the config that they give."""

import json

import datasets
import pytest

import tiny
from treadle import InputError

LF, V1, AXOLOTL, VEOMNI = "llamafactory", "llamafactory v1", "axolotl", "veomni"
QUESTION = {"role": "user", "content": "Sum?"}
# The part of Qwen3's template that is about reasoning.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.fixture
def listed(tmp_path):
    """Writes Alpaca rows and their dataset_info.json, and gives LLaMA-Factory's keys for them."""

    def write(rows, **entry):
        tiny.write_rows(tmp_path / "rows.jsonl", rows)
        (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": {"file_name": "rows.jsonl", **entry}}))
        return {"dataset_dir": str(tmp_path), "dataset": "mine"}

    return write


@pytest.fixture
def model_with(tmp_path):
    def write(name="model", **config):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return str(tmp_path / name)

    return write


def test_enable_thinking_false_removes_the_reasoning(shown, listed, tiny_model):
    keys = listed([{"instruction": "Sum?", "output": "<think>\nOne and two.\n</think>\n\n3"}]) | {"template": "qwen3"}
    template = f"data.chat_template={json.dumps(THINKING)}"
    [(_, supervised)] = shown(LF, keys, tiny_model(), template)
    assert "One and two." in supervised
    [(whole, supervised)] = shown(LF, keys | {"enable_thinking": False}, tiny_model(), template)
    assert whole.rstrip().endswith("assistant\n<think>\n\n</think>\n\n3<|im_end|>")
    assert supervised == "3<|im_end|>"


@pytest.mark.parametrize(
    "answer",
    [
        "<think>Add them.</think> 3",
        "<reasoning> Add them. </reasoning>\n3",
        "<|begin_of_thought|>\nAdd them.\n<|end_of_thought|>\n<|begin_of_solution|>\n3\n<|end_of_solution|>",
    ],
)
def test_split_thinking_moves_the_reasoning_to_the_templates_field(shown, tiny_model, tmp_path, answer):
    path = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"messages": [QUESTION, {"role": "assistant", "content": answer}]}]
    )
    keys = {"datasets": [{"path": str(path), "type": "chat_template", "split_thinking": True}]}
    [(_, supervised)] = shown(AXOLOTL, keys | {"chat_template_jinja": THINKING}, tiny_model())
    assert supervised == "<think>\nAdd them.\n</think>\n\n3<|im_end|>"
    [(_, supervised)] = shown(AXOLOTL, keys | {"chat_template": "chatml"}, tiny_model())
    assert supervised == "3<|im_end|>"


@pytest.mark.parametrize(("num_samples", "max_samples", "kept"), [(30, 5, 5), (5, 10, 5), (60, 50, 50)])
def test_max_samples_limits_what_num_samples_draws_from_all_rows(
    shown, listed, tiny_model, num_samples, max_samples, kept
):
    keys = listed([{"instruction": "Say.", "output": str(n)} for n in range(40)], num_samples=num_samples)
    samples = shown(LF, keys | {"max_samples": max_samples}, tiny_model())
    numbers = [int(supervised.removesuffix("<|im_end|>")) for _, supervised in samples]
    assert len(numbers) == kept
    assert len(set(numbers)) == min(kept, 40)
    assert max(numbers) >= 10


def test_columns_that_the_other_tool_does_not_read_stay_out(shown, listed, tiny_model, tmp_path):
    row = {"instruction": "Sum?", "output": "3", "system": "Unread", "context": "Unread", "history": [["Unread", "!"]]}
    row["tools"] = [{"name": "Unread"}]
    keys = listed([row], columns={"prompt": "instruction", "response": "output"})
    alpaca = {"datasets": [{"path": str(tmp_path / "rows.jsonl"), "type": "alpaca"}]}
    for whole, _ in [*shown(LF, keys, tiny_model()), *shown(AXOLOTL, alpaca, tiny_model())]:
        assert "Sum?" in whole
        assert "Unread" not in whole


def test_tokenized_path_replaces_the_data_once_it_holds_tokens(
    command, foreign, imported, listed, tiny_model, tmp_path
):
    keys = listed([{"instruction": "Sum?", "output": "3"}])
    keys |= {"model_name_or_path": str(tiny_model()), "tokenized_path": str(tmp_path / "tokens"), "val_size": 0.5}
    assert imported(LF, keys).recipe.data.train[0].subset == "mine"

    row = {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [-100, 6, 7], "images": None}
    other = row | {"input_ids": [8, 6, 7]}
    splits = {"train": datasets.Dataset.from_list([row]), "validation": datasets.Dataset.from_list([other])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "tokens")
    samples = json.loads(command("preview", foreign(LF, keys), "--json")[0])["samples"]
    assert samples == [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}]
    data = imported(LF, keys | {"dataset": None, "template": "qwen2_vl"}).recipe.data
    assert (data.eval[0].split, data.held_out) == ("validation", None)

    for unreadable in ({"stage": "dpo"}, {"neat_packing": True}):
        with pytest.raises(InputError, match=r"tokenized_path: treadle cannot read .* add tokenized_path=null"):
            imported(LF, keys | unreadable)
        assert imported(LF, keys | unreadable, "tokenized_path=null").recipe.data.train[0].subset == "mine"


@pytest.mark.parametrize(
    ("kind", "length", "scaling"),
    [
        ("linear", 1000, None),
        ("linear", 1001, {"factor": 2.0}),
        ("yarn", 4000, {"factor": 4.0, "original_max_position_embeddings": 1000}),
        (
            "llama3",
            2500,
            {"factor": 3.0, "original_max_position_embeddings": 1000, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        ),
    ],
)
def test_rope_scaling_covers_cutoff_len(imported, model_with, kind, length, scaling):
    keys = {"model_name_or_path": model_with(max_position_embeddings=1000), "rope_scaling": kind, "cutoff_len": length}
    expected = {}
    if scaling:
        expected = {"rope_scaling": {"rope_type": kind, **scaling}, "max_position_embeddings": 1000 * scaling["factor"]}
    assert imported(LF, keys).recipe.model.config == expected


def test_rope_scaling_without_a_config_says_what_to_give(imported, model_with):
    keys = {"model_name_or_path": model_with(), "rope_scaling": "yarn"}
    with pytest.raises(InputError, match="rope_scaling: its factor needs") as refusal:
        imported(LF, keys)
    advice = str(refusal.value).split("'")[-2]
    assert imported(LF, keys, advice).recipe.model.config == {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}


def test_a_config_apart_from_the_weights_gives_its_differences(imported, model_with):
    weights = model_with("weights", rope_theta=1, hidden_size=8, architectures=["A"])
    config = model_with("config", rope_theta=2, hidden_size=8, architectures=["B"])
    keys = {"model": {"model_path": weights, "config_path": f"{config}/config.json", "model_config": {"more": 3}}}
    assert imported(VEOMNI, keys).recipe.model.config == {"rope_theta": 2, "more": 3}
