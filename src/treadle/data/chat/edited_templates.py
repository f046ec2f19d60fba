"""Tells the user where an edit to an export's chat template has no effect in treadle.

An export's templates have its settings written into them, for other programs. treadle uses an edited template as it is,
but it also applies those settings from the export's own files.
"""

from collections.abc import Iterator
from pathlib import Path

from treadle import hub
from treadle.data.formats.prompting import Prompting


def ignored_edits(folder: Path, prompting: Prompting) -> Iterator[str]:
    """Yield a warning for each template of an export whose edit treadle's own settings override."""
    for name, record in hub.read_object(folder / hub.ORIGINAL_TEMPLATES).items():
        file = folder / ("chat_template.jinja" if name == "default" else f"{hub.NAMED_TEMPLATES}/{name}.jinja")
        exported = record.get("exported") or ""
        text = file.read_text(encoding="utf-8") if file.is_file() else exported
        if text.rstrip() == exported.rstrip():
            continue
        original = record.get("original")
        if not prompting.templated:
            yield (
                f"{file} was edited, but treadle prompts this model without a chat template. To use the file, remove "
                f"`prompt_format` and `raw` from {hub.PROMPTING}."
            )
        elif original and exported.endswith(original) and exported.removesuffix(original) not in text:
            yield (
                f"The settings at the top of {file} were edited, but treadle takes them from {hub.TEMPLATE_ARGS} and "
                f"{hub.PROMPTING}. Change them there too."
            )
