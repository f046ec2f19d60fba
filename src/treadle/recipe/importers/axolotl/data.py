"""axolotl's data sets, templates and special tokens."""

import re
from typing import Any

from treadle.recipe.importers.key_tracker import NO_EFFECT, UNSUPPORTED, KeyRule, KeyTracker
from treadle.recipe.importers.shared import templates
from treadle.recipe.importers.value_types import Converter, anything, count, flag, number, one_of, text, texts
from treadle.recipe.sections.data import HUB_NAME, is_jinja

RULES = (
    KeyRule("sequence_len", "data.max_length", count, 512),
    KeyRule("excess_length_strategy", "data.overlong", one_of("drop", "truncate", **{"raise": "error"}), "drop"),
)
SECTIONS = {"datasets": "data.train", "pretraining_dataset": "data.train", "test_datasets": "data.eval"}
BUILDERS = ("json", "csv", "parquet", "arrow", "text")  # as a path, they mean the data_files
# The user's column in `chatml.X` and `llama3.X`.
USER_COLUMNS = {
    "intel": "question",
    "icr": "input",
    "prompt_pairs": "prompt",
    "ultra": "prompt",
    "argilla": "instruction",
}
MESSAGE_KEYS = {
    "role": "message_property_mappings.role message_field_role",
    "content": "message_property_mappings.content message_field_content",
    "weight": "message_field_training",
    "train_detail": "message_field_training_detail",
    "reasoning": "field_thinking message_property_mappings.reasoning_content",
}
# Columns that treadle would find by their names, and that axolotl's readers of plain text fields ignore.
IGNORED_COLUMNS = dict.fromkeys(["input", "history", "tools", "images", "videos", "audios"], False)
ROLES = ("system", "user", "assistant", "tool")
FIXED = {
    **dict.fromkeys(["train_on_eos", "train_on_eot"], "turn"),
    **{f"message_property_mappings.{name}": name for name in ("tool_calls", "tool_call_id", "name")},
    **{f"type.{name}_format": f"{{{name}}}" for name in ("prompt", "chosen", "rejected", "completion")},
}
REFUSED = "shards shards_idx skip input_transform logprobs_field"
DROPPED = {
    "treadle finds it out from the file or the template": "ds_type template_thinking_key",
    NO_EFFECT: """trust_remote_code preprocess_shards name revision field field_* message_* roles roles_to_train
        drop_system_message split_thinking chat_template chat_template_jinja""",
}


class _Dataset:
    """One entry of a list of data sets."""

    def __init__(self, tracker: KeyTracker, key: str, ours: str) -> None:
        self.tracker = tracker
        self.key = key
        self.ours = ours
        self.layout: str | None = None  # "" if it uses the recipe's template, and None if it uses none

    def take(self, names: str, convert: Converter = text, default: Any = None) -> Any:
        return self.tracker.take(" ".join(f"{self.key}.{name}" for name in names.split()), self.ours, convert, default)

    def files(self) -> list[dict[str, Any]]:
        """Return the items of `data.train` or `data.eval` that this entry stands for."""
        tracker = self.tracker
        reading = self._reading()
        path = tracker.require(f"{self.key}.path", self.ours, tracker.path, "")
        files = self.take("data_files", texts, [])
        hub = HUB_NAME.fullmatch(path)
        location = {"split": self.take("split")}
        if hub:
            split = location["split"] or ("test" if self.ours == "data.eval" and not files else "train")
            location = {"subset": self.take("name"), "split": split, "revision": self.take("revision")}
        if files and (path in BUILDERS or (not hub and all(map(tracker.find, files)))):
            return [_without_empty({"path": tracker.find(file) or file, **location, **reading}) for file in files]
        return [_without_empty({"path": path, **location, "files": files, **reading})]

    def _reading(self) -> dict[str, Any]:
        """Return the settings with which treadle reads the rows as the entry's `type` does."""
        objective = self.tracker.settings["objective.name"]
        dataset_type = self.take("type", text, "")
        family, _, variant = dataset_type.partition(".")
        is_preference = objective not in ("sft", "dft", "grpo")
        if self.tracker.inside(f"{self.key}.type"):
            return self._preference_text(objective) if is_preference else self._formatted()
        if dataset_type in ("completion", "pretrain") or (not dataset_type and self.key.startswith("pretraining")):
            return {"columns": {"text": self.take("field text_column", text, "text")}}
        if dataset_type in ("", "input_output", "passthrough.default"):
            self.layout = "" if objective == "grpo" else None
            return {}
        if dataset_type == "alpaca":
            columns = {"system": False, "user": "instruction", "input": "input", "assistant": "output"}
            return {"prompt_format": "alpaca", "columns": IGNORED_COLUMNS | columns}
        if dataset_type == "chat_template" or (is_preference and dataset_type == "chat_template.default"):
            self.layout = ""
            return self._chat(is_preference)
        if is_preference and family in ("chat_template", "chatml", "llama3"):
            self.layout = family.removeprefix("chat_template")
            if objective != "kto" and (variant == "argilla_chat" or dataset_type == "chat_template.argilla"):
                return self._whole_conversations(dataset_type)
            if self.layout and variant in USER_COLUMNS:
                answers = {"assistant": "completion", "label": "label"} if objective == "kto" else self._pair("field_")
                return {"columns": {**IGNORED_COLUMNS, "system": "system", "user": USER_COLUMNS[variant], **answers}}
        self.tracker.refuse(
            f"{self.key}.type",
            f"treadle has no reader called {dataset_type}; add data.transform=file.py:function, with a function "
            f"from one row to a row that treadle reads, or save such rows and add {self.ours}=FILE",
            "data.transform",
        )
        return {}

    def _whole_conversations(self, dataset_type: str) -> dict[str, Any]:
        """Return the settings for pairs whose columns both hold the prompt too. Only one such type can rename keys."""
        if dataset_type != "chat_template.argilla_chat":
            return {}
        return {"columns": {"system": False, **self._pair("field_")}, "keys": self._message_keys()}

    def _pair(self, prefix: str) -> dict[str, str]:
        return {name: self.take(prefix + name, text, name) for name in ("chosen", "rejected")}

    def _chat(self, paired: bool) -> dict[str, Any]:
        columns = {"messages": self.take("field_messages", text, "messages"), "tools": self.take("field_tools")}
        columns = _without_empty(columns) | {"system": self.take("field_system", text, False if paired else "system")}
        keys = self._message_keys()
        roles = keys.get("roles", {})
        trained = self.take("roles_to_train", texts, ["assistant"])
        if {roles.get(name, name.lower().replace("gpt", "assistant")) for name in trained} != {"assistant"}:
            self.tracker.refuse(
                f"{self.key}.roles_to_train", "treadle trains the assistant, or messages that have a weight"
            )
        return {"columns": columns | (self._pair("field_") if paired else {}), "keys": keys}

    def _message_keys(self) -> dict[str, Any]:
        roles: dict[str, str] = {}
        for role in ROLES:
            spellings = self.take(f"roles.{role}", texts, [])
            roles |= {name: role for name in spellings if name != role}
        return _without_empty({name: self.take(theirs) for name, theirs in MESSAGE_KEYS.items()} | {"roles": roles})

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
            self.tracker.approximate(f"{self.key}.type.system_prompt", "it is used even for a row that has its own")
        return {"prompt_format": layout, "columns": IGNORED_COLUMNS | columns}

    def _preference_text(self, objective: str) -> dict[str, Any]:
        names = ("prompt", "completion", "label") if objective == "kto" else ("prompt", "chosen", "rejected")
        self.take("type.field_system")  # only a prompt_format could show it, and that is refused
        columns = {name: self.take(f"type.field_{name}", text, name) for name in names}
        return {"columns": {**IGNORED_COLUMNS, "system": False, **columns}}


def translate_data(tracker: KeyTracker) -> None:
    """Import the keys about data."""
    tracker.apply(RULES)
    datasets = []
    for section, ours in SECTIONS.items():
        for position in filter(str.isdigit, tracker.inside(section)):
            dataset = _Dataset(tracker, f"{section}.{position}", ours)
            datasets.append(dataset)
            tracker.settings.setdefault(ours, []).extend(dataset.files())
    if path := tracker.take("pretraining_dataset", "data.train", tracker.path):
        tracker.settings["data.train"] = [{"path": path, "columns": {"text": "text"}}]
    if "data.train" not in tracker.settings:
        tracker.refuse("datasets", "is required, as a list of {path, type}", "data.train")
    pretraining = path or tracker.inside("pretraining_dataset")
    tracker.copy("streaming", "data.stream", flag, True if pretraining else None)
    if tracker.take("pretraining_sample_concatenation", "data.train", flag):
        tracker.approximate("pretraining_sample_concatenation", "documents in a pack do not attend to each other")
    if "data.eval" not in tracker.settings:
        tracker.copy("val_set_size", "data.held_out", lambda value: number(value) or None)
    if tracker.settings["objective.name"] in ("sft", "dft"):
        tracker.copy("train_on_inputs", "data.supervise", one_of(true="all", false="answers"), "answers")
    _order(tracker)
    _template(tracker, [dataset for dataset in datasets if dataset.layout is not None])
    _tokens(tracker)
    for key in (dataset.key for dataset in datasets):
        tracker.allow_only({f"{key}.{name}": value for name, value in FIXED.items()})
        tracker.mark_remaining("refused", {UNSUPPORTED: _within(key, f"{REFUSED} message_property_mappings.* roles.*")})
        tracker.mark_remaining("dropped", {note: _within(key, names) for note, names in DROPPED.items()})


def _order(tracker: KeyTracker) -> None:
    in_order = tracker.take("curriculum_sampling", "data.shuffle", flag)
    merged = tracker.take("shuffle_merged_datasets", "data.shuffle", flag, True)
    before = tracker.take("shuffle_before_merging_datasets", "data.shuffle", flag)
    once = before or (merged and len(tracker.settings.get("data.train", ())) > 1)
    tracker.settings["data.shuffle"] = bool(once or not in_order)
    if in_order and once:
        tracker.approximate("curriculum_sampling", "the rows are shuffled in each epoch, and not just once")


def _template(tracker: KeyTracker, chats: list[_Dataset]) -> None:
    """Import the chat template. treadle has one template, and one rule for system messages, for all data sets."""
    for section in ("chat_template_kwargs", "trl.chat_template_kwargs"):
        for name in tracker.inside(section):
            tracker.copy(f"{section}.{name}", f"data.template_args.{name}", anything)
    for name in tracker.inside("processor_kwargs"):
        tracker.copy(f"processor_kwargs.{name}", f"media.processor.{name}", anything)
    if not chats:
        return

    def spellings(name: str) -> str:
        return " ".join([name, *(f"{chat.key}.{name}" for chat in chats)])

    if tracker.settings["objective.name"] in ("sft", "dft"):  # axolotl's readers of pairs and prompts ignore these
        _switch_for_all(tracker, chats, "drop_system_message", "data.system_role", "drop")
        _switch_for_all(tracker, chats, "split_thinking", "data.reasoning", "split")

    key = spellings("chat_template")
    name = tracker.take(
        key, "data.chat_template", text, "jinja" if tracker.has(spellings("chat_template_jinja")) else ""
    )
    if built_in := {chat.layout for chat in chats if chat.layout}:
        key = " ".join(f"{chat.key}.type" for chat in chats if chat.layout)
        if len({chat.layout or name for chat in chats}) > 1:
            tracker.refuse(key, "treadle needs one chat template for all data sets")
        if name not in built_in:
            tracker.drop("chat_template", "the data sets' type has its own layout")
        name = built_in.pop()
    if name == "jinja":
        source = tracker.require(spellings("chat_template_jinja"), "data.chat_template", text, "chatml")
        tracker.settings["data.chat_template"] = source if is_jinja(source) else tracker.find(source) or source
    elif fallback := re.fullmatch("tokenizer_default_fallback_(.+)", name):
        templates.choose(tracker, key, fallback[1], only_as_fallback=True)
    elif name not in ("", "tokenizer_default"):
        templates.choose(tracker, key, name)


def _switch_for_all(tracker: KeyTracker, chats: list[_Dataset], name: str, ours: str, value: str) -> None:
    """Import a flag of each data set as one setting for them all."""
    keys = [f"{chat.key}.{name}" for chat in chats]
    flags = {tracker.take(key, ours, flag, False) for key in keys}
    if flags == {True}:
        tracker.settings[ours] = value
    elif True in flags:
        tracker.refuse(" ".join(keys), f"treadle needs it for all data sets or for none; for all, add {ours}={value}")


def _tokens(tracker: KeyTracker) -> None:
    eos = tracker.take("special_tokens.eos_token", "data.stop_tokens", texts, [])
    stops = eos + tracker.take("eot_tokens", "data.stop_tokens", texts, [])
    if stops:
        tracker.settings["data.stop_tokens"] = list(dict.fromkeys(stops))
    special = tracker.take("special_tokens.additional_special_tokens", "data.add_tokens", texts, [])
    added = eos + special + tracker.take("tokens", "data.add_tokens", texts, [])
    if added:
        tracker.settings["data.add_tokens"] = list(dict.fromkeys(added))
    if eos:
        tracker.approximate(
            "special_tokens.eos_token", "it ends answers, but raw text ends with the tokenizer's own EOS"
        )
    tracker.mark_remaining(
        "approximated", {"the tokenizer keeps its own": "special_tokens.bos_token special_tokens.unk_token"}
    )
    tracker.mark_remaining("dropped", {"treadle does not pad": "special_tokens.pad_token"})


def _without_empty(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _within(key: str, names: str) -> str:
    return " ".join(f"{key}.{name}" for name in names.split())
