"""axolotl's data sets, templates and special tokens."""

import re
from typing import Any

from treadle.recipe.importers.key_tracker import IDLE, LACKING, KeyRule, KeyTracker
from treadle.recipe.importers.shared import templates
from treadle.recipe.importers.value_types import Kind, anything, count, flag, number, one_of, text, texts
from treadle.recipe.sections.data import HUB_NAME, is_jinja

RULES = (
    KeyRule("sequence_len", "data.max_length", count, 512),
    KeyRule("excess_length_strategy", "data.overlong", one_of("drop", "truncate", **{"raise": "error"}), "drop"),
)
SECTIONS = {"datasets": "data.train", "pretraining_dataset": "data.train", "test_datasets": "data.eval"}
BUILDERS = ("json", "csv", "parquet", "arrow", "text")  # as a path, they mean the data_files
# The user's column in `chatml.X` and `llama3.X`.
ASKING = {"intel": "question", "icr": "input", "prompt_pairs": "prompt", "ultra": "prompt", "argilla": "instruction"}
MESSAGE_KEYS = {
    "role": "message_property_mappings.role message_field_role",
    "content": "message_property_mappings.content message_field_content",
    "weight": "message_field_training",
    "train_detail": "message_field_training_detail",
    "reasoning": "field_thinking message_property_mappings.reasoning_content",
}
# Columns that treadle would find by their names, and that axolotl's readers of plain text fields ignore.
UNREAD = dict.fromkeys(["input", "history", "tools", "images", "videos", "audios"], False)
ROLES = ("system", "user", "assistant", "tool")
FIXED = {
    **dict.fromkeys(["train_on_eos", "train_on_eot"], "turn"),
    **{f"message_property_mappings.{name}": name for name in ("tool_calls", "tool_call_id", "name")},
    **{f"type.{name}_format": f"{{{name}}}" for name in ("prompt", "chosen", "rejected", "completion")},
}
REFUSED = "shards shards_idx skip input_transform logprobs_field"
DROPPED = {
    "treadle finds it out from the file or the template": "ds_type template_thinking_key",
    IDLE: """trust_remote_code preprocess_shards name revision field field_* message_* roles roles_to_train
        drop_system_message split_thinking chat_template chat_template_jinja""",
}


class _Dataset:
    """One entry of a list of data sets."""

    def __init__(self, ledger: KeyTracker, key: str, ours: str) -> None:
        self.ledger = ledger
        self.key = key
        self.ours = ours
        self.layout: str | None = None  # "" if it uses the recipe's template, and None if it uses none

    def take(self, names: str, kind: Kind = text, default: Any = None) -> Any:
        return self.ledger.take(" ".join(f"{self.key}.{name}" for name in names.split()), self.ours, kind, default)

    def files(self) -> list[dict[str, Any]]:
        ledger = self.ledger
        reading = self._reading()
        path = ledger.require(f"{self.key}.path", self.ours, ledger.path, "")
        files = self.take("data_files", texts, [])
        hub = HUB_NAME.fullmatch(path)
        place = {"split": self.take("split")}
        if hub:
            split = place["split"] or ("test" if self.ours == "data.eval" and not files else "train")
            place = {"subset": self.take("name"), "split": split, "revision": self.take("revision")}
        if files and (path in BUILDERS or (not hub and all(map(ledger.find, files)))):
            return [_set({"path": ledger.find(file) or file, **place, **reading}) for file in files]
        return [_set({"path": path, **place, "files": files, **reading})]

    def _reading(self) -> dict[str, Any]:
        """How its rows are read, by its type."""
        objective = self.ledger.settings["objective.name"]
        kind = self.take("type", text, "")
        family, _, variant = kind.partition(".")
        judged = objective not in ("sft", "dft", "grpo")
        if self.ledger.inside(f"{self.key}.type"):
            return self._judged_text(objective) if judged else self._formatted()
        if kind in ("completion", "pretrain") or (not kind and self.key.startswith("pretraining")):
            return {"columns": {"text": self.take("field text_column", text, "text")}}
        if kind in ("", "input_output", "passthrough.default"):
            self.layout = "" if objective == "grpo" else None
            return {}
        if kind == "alpaca":
            columns = {"system": False, "user": "instruction", "input": "input", "assistant": "output"}
            return {"prompt_format": "alpaca", "columns": UNREAD | columns}
        if kind == "chat_template" or (judged and kind == "chat_template.default"):
            self.layout = ""
            return self._chat(judged)
        if judged and family in ("chat_template", "chatml", "llama3"):
            self.layout = family.removeprefix("chat_template")
            if objective != "kto" and (variant == "argilla_chat" or kind == "chat_template.argilla"):
                return self._whole_conversations(kind)
            if self.layout and variant in ASKING:
                answers = {"assistant": "completion", "label": "label"} if objective == "kto" else self._pair("field_")
                return {"columns": {**UNREAD, "system": "system", "user": ASKING[variant], **answers}}
        self.ledger.refuse(
            f"{self.key}.type",
            f"treadle has no reader called {kind}; add data.transform=file.py:function, with a function from one row "
            f"to a row that treadle reads, or save such rows and add {self.ours}=FILE",
            "data.transform",
        )
        return {}

    def _whole_conversations(self, kind: str) -> dict[str, Any]:
        """Pairs in which both columns hold the prompt too. Only one of these types has keys that rename things."""
        if kind != "chat_template.argilla_chat":
            return {}
        return {"columns": {"system": False, **self._pair("field_")}, "keys": self._message_keys()}

    def _pair(self, prefix: str) -> dict[str, str]:
        return {name: self.take(prefix + name, text, name) for name in ("chosen", "rejected")}

    def _chat(self, paired: bool) -> dict[str, Any]:
        columns = {"messages": self.take("field_messages", text, "messages"), "tools": self.take("field_tools")}
        columns = _set(columns) | {"system": self.take("field_system", text, False if paired else "system")}
        keys = self._message_keys()
        roles = keys.get("roles", {})
        trained = self.take("roles_to_train", texts, ["assistant"])
        if {roles.get(name, name.lower().replace("gpt", "assistant")) for name in trained} != {"assistant"}:
            self.ledger.refuse(
                f"{self.key}.roles_to_train", "treadle trains the assistant, or messages that have a weight"
            )
        return {"columns": columns | (self._pair("field_") if paired else {}), "keys": keys}

    def _message_keys(self) -> dict[str, Any]:
        roles = {name: role for role in ROLES for name in self.take(f"roles.{role}", texts, []) if name != role}
        return _set({name: self.take(theirs) for name, theirs in MESSAGE_KEYS.items()} | {"roles": roles})

    def _formatted(self) -> dict[str, Any]:
        names = {"user": "instruction", "input": "input", "assistant": "output", "system": "system"}
        columns = {ours: self.take(f"type.field_{theirs}", text, theirs) for ours, theirs in names.items()}
        if columns["input"] == "input" and "input" in (columns["user"], columns["assistant"]):
            columns["input"] = False
        layout = {
            "text": self.take("type.format", text, "{instruction} {input} "),
            "without_input": self.take("type.no_input_format", text, "{instruction} "),
            "system": self.take("type.system_format", text, "{system}"),
        }
        if system := self.take("type.system_prompt"):
            start = layout.pop("system").replace("{system}", system)
            layout = {name: start + value for name, value in layout.items()}
            columns["system"] = False
            self.ledger.approximate(f"{self.key}.type.system_prompt", "it is used even for a row that has its own")
        return {"prompt_format": layout, "columns": UNREAD | columns}

    def _judged_text(self, objective: str) -> dict[str, Any]:
        names = ("prompt", "completion", "label") if objective == "kto" else ("prompt", "chosen", "rejected")
        self.take("type.field_system")  # only a prompt_format could show it, and that is refused
        columns = {name: self.take(f"type.field_{name}", text, name) for name in names}
        return {"columns": {**UNREAD, "system": False, **columns}}


def translate(ledger: KeyTracker) -> None:
    ledger.apply(RULES)
    datasets = []
    for section, ours in SECTIONS.items():
        for position in filter(str.isdigit, ledger.inside(section)):
            datasets.append(dataset := _Dataset(ledger, f"{section}.{position}", ours))
            ledger.settings.setdefault(ours, []).extend(dataset.files())
    if path := ledger.take("pretraining_dataset", "data.train", ledger.path):
        ledger.settings["data.train"] = [{"path": path, "columns": {"text": "text"}}]
    if "data.train" not in ledger.settings:
        ledger.refuse("datasets", "is required, as a list of {path, type}", "data.train")
    ledger.copy("streaming", "data.stream", flag, bool(path or ledger.inside("pretraining_dataset")) or None)
    if ledger.take("pretraining_sample_concatenation", "data.train", flag):
        ledger.approximate("pretraining_sample_concatenation", "documents in a pack do not attend to each other")
    if "data.eval" not in ledger.settings:
        ledger.copy("val_set_size", "data.held_out", lambda value: number(value) or None)
    if ledger.settings["objective.name"] in ("sft", "dft"):
        ledger.copy("train_on_inputs", "data.supervise", one_of(true="all", false="answers"), "answers")
    _order(ledger)
    _template(ledger, [dataset for dataset in datasets if dataset.layout is not None])
    _tokens(ledger)
    for key in (dataset.key for dataset in datasets):
        ledger.fix({f"{key}.{name}": value for name, value in FIXED.items()})
        ledger.settle("refused", {LACKING: _within(key, f"{REFUSED} message_property_mappings.* roles.*")})
        ledger.settle("dropped", {note: _within(key, names) for note, names in DROPPED.items()})


def _order(ledger: KeyTracker) -> None:
    in_order = ledger.take("curriculum_sampling", "data.shuffle", flag)
    merged = ledger.take("shuffle_merged_datasets", "data.shuffle", flag, True)
    before = ledger.take("shuffle_before_merging_datasets", "data.shuffle", flag)
    once = before or (merged and len(ledger.settings.get("data.train", ())) > 1)
    ledger.settings["data.shuffle"] = bool(once or not in_order)
    if in_order and once:
        ledger.approximate("curriculum_sampling", "the rows are shuffled in each epoch, and not just once")


def _template(ledger: KeyTracker, chats: list[_Dataset]) -> None:
    """treadle has one template, and one rule for system messages, for all data sets."""
    for section in ("chat_template_kwargs", "trl.chat_template_kwargs"):
        for name in ledger.inside(section):
            ledger.copy(f"{section}.{name}", f"data.template_args.{name}", anything)
    for name in ledger.inside("processor_kwargs"):
        ledger.copy(f"processor_kwargs.{name}", f"media.processor.{name}", anything)
    if not chats:
        return

    def spellings(name: str) -> str:
        return " ".join([name, *(f"{chat.key}.{name}" for chat in chats)])

    if ledger.settings["objective.name"] in ("sft", "dft"):  # axolotl's readers of pairs and prompts ignore these
        _switch_for_all(ledger, chats, "drop_system_message", "data.system_role", "drop")
        _switch_for_all(ledger, chats, "split_thinking", "data.reasoning", "split")

    key = spellings("chat_template")
    name = ledger.take(key, "data.chat_template", text, "jinja" if ledger.has(spellings("chat_template_jinja")) else "")
    if built_in := {chat.layout for chat in chats if chat.layout}:
        key = " ".join(f"{chat.key}.type" for chat in chats if chat.layout)
        if len({chat.layout or name for chat in chats}) > 1:
            ledger.refuse(key, "treadle needs one chat template for all data sets")
        if name not in built_in:
            ledger.drop("chat_template", "the data sets' type has its own layout")
        name = built_in.pop()
    if name == "jinja":
        source = ledger.require(spellings("chat_template_jinja"), "data.chat_template", text, "chatml")
        ledger.settings["data.chat_template"] = source if is_jinja(source) else ledger.find(source) or source
    elif fallback := re.fullmatch("tokenizer_default_fallback_(.+)", name):
        templates.choose(ledger, key, fallback[1], only_as_fallback=True)
    elif name not in ("", "tokenizer_default"):
        templates.choose(ledger, key, name)


def _switch_for_all(ledger: KeyTracker, chats: list[_Dataset], name: str, ours: str, value: str) -> None:
    """Import a flag of each data set as one setting for them all."""
    keys = [f"{chat.key}.{name}" for chat in chats]
    flags = {ledger.take(key, ours, flag, False) for key in keys}
    if flags == {True}:
        ledger.settings[ours] = value
    elif True in flags:
        ledger.refuse(" ".join(keys), f"treadle needs it for all data sets or for none; for all, add {ours}={value}")


def _tokens(ledger: KeyTracker) -> None:
    ends = ledger.take("special_tokens.eos_token", "data.stop_tokens", texts, [])
    if stops := list(dict.fromkeys(ends + ledger.take("eot_tokens", "data.stop_tokens", texts, []))):
        ledger.settings["data.stop_tokens"] = stops
    more = ledger.take("special_tokens.additional_special_tokens", "data.add_tokens", texts, [])
    if added := list(dict.fromkeys(ends + more + ledger.take("tokens", "data.add_tokens", texts, []))):
        ledger.settings["data.add_tokens"] = added
    if ends:
        ledger.approximate(
            "special_tokens.eos_token", "it ends answers, but raw text ends with the tokenizer's own EOS"
        )
    ledger.settle("approximated", {"the tokenizer keeps its own": "special_tokens.bos_token special_tokens.unk_token"})
    ledger.settle("dropped", {"treadle does not pad": "special_tokens.pad_token"})


def _set(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _within(key: str, names: str) -> str:
    return " ".join(f"{key}.{name}" for name in names.split())
