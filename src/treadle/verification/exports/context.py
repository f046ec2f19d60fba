"""The size of the context in which a GGUF export is checked, and the check of the one that its Modelfile sets."""

import re
from collections.abc import Iterator, Sequence

from treadle.models.rope_scaling import table_limits
from treadle.runtime.file_names import MODELFILE
from treadle.verification.differences import Check
from treadle.verification.exports.export import Export, Trained
from treadle.verification.exports.programs.program import Case

SPARE_CONTEXT = 256  # tokens, for a program whose template makes a prompt longer than treadle's
QUOTED = re.compile(r'""".*?"""', re.DOTALL)
NUM_CTX = re.compile(r'^\s*PARAMETER\s+num_ctx\s+"?(\d+)', re.MULTILINE | re.IGNORECASE)


def longrope_limit(export: Export, trained: Trained) -> int | None:
    """Return the context above which llama.cpp and Ollama give every text LongRoPE's long factors, if it has any."""
    return table_limits(trained.source.config).get("longrope") if export.gguf else None


def context_for(export: Export, trained: Trained, cases: Sequence[Case]) -> int:
    """Return a context that holds each prompt and its answer, and in which they have the RoPE of training."""
    context = _needed(cases) + SPARE_CONTEXT
    return min(context, longrope_limit(export, trained) or context)


def check_context(export: Export, trained: Trained, cases: Sequence[Case], reads_modelfile: bool) -> Iterator[Check]:
    """Yield a check if the export's own context would give other answers than the one in which it was checked."""
    own = _context_of(export)
    if own is None:
        return
    limit = longrope_limit(export, trained)
    if reads_modelfile and own < _needed(cases):
        problem = f"the Modelfile's num_ctx is {own:,}, and a prompt with its answer takes {_needed(cases):,} tokens"
        yield Check("context", "fail", f"{problem}, so Ollama would cut it; raise num_ctx")
    elif limit and own > limit:
        detail = (
            f"LongRoPE's long factors are not checked. The export's context of {own:,} gives them to every prompt, "
            f"and training only to texts over {limit:,} tokens. Shorter ones have treadle's answers only with a "
            f"context of {limit:,} or less, such as verify gives a program that it starts"
        )
        yield Check("context", "skipped", detail)


def _needed(cases: Sequence[Case]) -> int:
    return max((len(case.ids) + case.answer_tokens for case in cases), default=0)


def _context_of(export: Export) -> int | None:
    """Return the Modelfile's `num_ctx`, which the export's README also gives llama.cpp."""
    modelfile = export.folder / MODELFILE
    if not (export.gguf and modelfile.is_file()):
        return None
    sizes = NUM_CTX.findall(QUOTED.sub("", modelfile.read_text(encoding="utf-8", errors="replace")))
    return int(sizes[-1]) if sizes else None
