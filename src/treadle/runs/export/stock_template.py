"""Makes an export's chat template give treadle's prompt in stock transformers, which reads none of treadle's files."""

import json
from pathlib import Path
from typing import Any

from treadle import hub
from treadle.data.chat.encoder import start_ids_of
from treadle.data.chat.portable.jinja_template import with_settings, without_template
from treadle.data.formats.prompting import Prompting


def bake_templates(export: Path, prompting: Prompting, trust_remote_code: bool) -> None:
    """Write an export's template variables, clock, `system_role` and prompt format into its chat templates.

    The system message is left out. A template that changes is kept in `ORIGINAL_TEMPLATES`, for treadle's own use.
    """
    files = {file.stem: file for file in sorted((export / hub.NAMED_TEMPLATES).glob("*.jinja"))}
    files["default"] = export / "chat_template.jinja"
    originals = {name: file.read_text(encoding="utf-8") for name, file in files.items() if file.is_file()}
    if prompting.templated:
        variables = hub.read_object(export / hub.TEMPLATE_ARGS)
        baked = {name: with_settings(text, variables, prompting.system_role) for name, text in originals.items()}
    else:
        start = _start_of_raw_text(hub.read_tokenizer(export, trust_remote_code))
        baked = dict.fromkeys(files, without_template(prompting.shared(), *start))

    changed = {
        name: {"exported": text, "original": originals.get(name)}
        for name, text in baked.items()
        if text != originals.get(name)
    }
    for name in changed:
        files[name].write_text(baked[name], encoding="utf-8")
    if changed:
        (export / hub.ORIGINAL_TEMPLATES).write_text(json.dumps(changed, indent=2) + "\n")


def _start_of_raw_text(tokenizer: Any) -> tuple[str, str]:
    """Return the tokens that come before raw text, and the space that SentencePiece may put only at a text's start."""
    start_ids = start_ids_of(tokenizer)
    start = "".join(tokenizer.convert_ids_to_tokens(start_ids))
    wanted = [*start_ids, *tokenizer.encode("a", add_special_tokens=False)]
    return start, "" if tokenizer.encode(start + "a", add_special_tokens=False) == wanted else " "
