"""Tiny chat models that have learnt to answer and stop, and ways to plant a fault in their exports."""

import json
import shutil

import gguf

import tiny
import tiny_vocabularies
import treadle
from treadle.verification.exports.cases import PROBES

END = "<|done|>"  # llama.cpp would stop on a well-known name, whatever the file says
TEMPLATE = tiny_vocabularies.template("<|im_start|>ROLE\nTEXT" + END, "<|im_start|>assistant\n")
ANSWERS = {"Name the token.": "the model token", "Name the world.": "Hello, café world!", "Count 12.": "1 12 123"}
CHECKS = ("prompts", "tools", "stops", "weights", "answers", "cost")


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def tokenizer(kind="llama3", template=TEMPLATE):
    """Return a tokenizer with a BOS, whose turns end with `END`."""
    words = tiny_vocabularies.tokenizer(kind)
    words.add_special_tokens({"eos_token": END})
    words.add_tokens(["<|im_start|>"], special_tokens=True)
    words.chat_template = template
    return words


def train(folder, family="llama", words=None, config=None, steps=30, **sections):
    """Train a tiny model on `ANSWERS`, which are also its held-out rows. Return the run's folder."""
    words = words or tokenizer()
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id, "pad_token_id": None}
    shape = {"vocab_size": len(words), "num_hidden_layers": 2, "max_position_embeddings": 2048}
    tiny.build(family, **shape | ids | (config or {})).save_pretrained(folder / "source")
    words.save_pretrained(folder / "source")
    rows = [chat(*pair) for pair in ANSWERS.items()]
    held_out = tiny.write_rows(folder / "eval.jsonl", rows)
    rows += [chat(PROBES[name].messages[0].content, "I don't") for name in ("digits", "accents", "emoji")]
    recipe = {
        "model": {"name": str(folder / "source")},
        "data": {"train": str(tiny.write_rows(folder / "train.jsonl", rows)), "eval": str(held_out)},
        "optimizer": {"lr": 0.005},
        "batch": {"rows": len(rows)},
        "train": {"steps": steps, "precision": "fp32", "device": "cpu"},
        "output": {"dir": str(folder / "run")},
    }
    return treadle.train(recipe | {name: recipe.get(name, {}) | keys for name, keys in sections.items()}).folder


def checks_of(export, **options):
    """Return the checks by name, each as its status and its detail in one text."""
    checks = {check["name"]: f"{check['status']}: {check['detail']}" for check in treadle.verify(export, **options)}
    print(*checks.items(), sep="\n")
    return checks


def having(status, checks):
    return [name for name, text in checks.items() if text.startswith(status)]


def copied(export, folder):
    return shutil.copytree(export, folder / "copy")


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_text(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def gguf_value(file, key):
    return gguf.GGUFReader(file).fields[key].contents()


def change_gguf(file, values=None, tensor=lambda name, data: data):
    """Write a GGUF file again, with other `values` for some keys, and each tensor passed through `tensor`.

    A value of None removes its key.
    """
    reader = gguf.GGUFReader(file)
    changed = file.with_suffix(".changed")
    writer = gguf.GGUFWriter(changed, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        value = (values or {}).get(key, field.contents())
        if value is not None and not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, value, field.types[0], field.types[1] if len(field.types) > 1 else None)
    for stored in reader.tensors:
        writer.add_tensor(stored.name, tensor(stored.name, stored.data), raw_dtype=stored.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    changed.replace(file)


def unpermuted(name, data):
    """Return the q or k rows of a tiny Llama in transformers' order, and any other tensor as it is."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return data
    head_size = tiny.COMMON["hidden_size"] // tiny.COMMON["num_attention_heads"]
    return data.reshape(-1, head_size // 2, 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
