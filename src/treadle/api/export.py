"""`treadle.export`."""

import os
import shlex
import shutil
from pathlib import Path
from typing import Literal

from treadle.recipe.sections.values import ExportDtype
from treadle.runtime import terminal
from treadle.runtime.errors import InputError, TreadleError
from treadle.runtime.extras import require
from treadle.runtime.file_names import MODELFILE

FORMATS = ("safetensors", "gguf")


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    step: int | None = None,
    merge: bool | None = None,
    dtype: ExportDtype | None = None,
    model: str | os.PathLike[str] | None = None,
    experts: Literal["per-expert", "merged"] | None = None,
    format: Literal["safetensors", "gguf"] = "safetensors",
    quant: str | None = None,
    verify: bool = True,
    with_system: bool | None = None,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write a run's result, or its checkpoint `step`, as a transformers, PEFT or GGUF folder. Return that folder.

    `merge` adds a LoRA adapter to the weights, which only GGUF does by default. `model` is where the run's source model
    is now, if it has moved. `experts` is the layout of a LLaDA2 model's; to convert one, give its folder as `run`.

    A GGUF export is in the type `quant`, and is checked in llama.cpp if that is installed, unless `verify` is off. It
    holds the run's system message if `with_system`, which by default it does unless it is pushed.

    `push` is a repository on the hub, OWNER/NAME, which is private unless `public`. Without `out`, it gets `run`
    itself: an export, or a run's result.
    """
    run = Path(run).expanduser()
    _check_format(format, {"dtype": dtype, "experts": experts}, {"quant": quant})
    if public and push is None:
        raise InputError("--public is about an upload; add --push OWNER/NAME")
    if out is None:
        writing = [step, merge, dtype, model, experts, quant]
        must_convert = format == "gguf" and not (run / MODELFILE).is_file()
        if push is None or must_convert or any(option is not None for option in writing):
            raise InputError("--out is missing: name a new or empty folder for the export")
        _push_existing(run, push, public, bool(with_system))
        return run
    if with_system and format != "gguf":
        raise InputError("--with-system is for --format gguf; a safetensors export never holds the system message")

    from treadle.hub.upload import check_access
    from treadle.runs.export.needed_models import needed_by_folder
    from treadle.runs.export.origins import Origin, remember
    from treadle.runs.export.push import push_command
    from treadle.runs.export.writer import export_run

    if push is not None:
        check_access(push, private=not public, needed=needed_by_folder(run))
    out = Path(out).expanduser()
    source = None if model is None else str(Path(model).absolute()) if Path(model).is_dir() else os.fspath(model)
    if with_system is None:
        with_system = push is None
    if format == "gguf":
        require("gguf", "--format gguf")
        from treadle.runs.export.gguf_folder import GgufOptions, export_gguf

        options = GgufOptions((quant or "f16").lower(), as_adapter=merge is False, with_system=with_system)
        exported = export_gguf(run, out, step, source, options)
    else:
        exported = export_run(run, out, step, bool(merge), dtype, source, experts)
    remember(out, Origin(exported.made_from, exported.step.step if exported.step else None, source))

    if exported.step:
        terminal.say(f"Exported {exported.step}.")
    if exported.note:
        terminal.say(exported.note)
    if format == "gguf" and verify:
        pushing = None if push is None else push_command(out, push, not public, with_system)
        _verify_in_llama_cpp(out, exported.trust_remote_code, pushing)
    if push is not None:
        _push_existing(out, push, public, with_system)
    return out


def _check_format(format: str, for_safetensors: dict[str, str | None], for_gguf: dict[str, str | None]) -> None:
    """Refuse an unknown format, or an option of the other one."""
    if format not in FORMATS:
        raise InputError(f"format: {format} is not one of {', '.join(FORMATS)}")
    foreign = for_safetensors if format == "gguf" else for_gguf
    advice = "a GGUF file's type is set with --quant" if format == "gguf" else "add --format gguf"
    for name, value in foreign.items():
        if value is not None:
            raise InputError(f"--{name} does not apply to {format}; {advice}")


def _verify_in_llama_cpp(export: Path, trust_remote_code: bool, push_command: str | None) -> None:
    """Check a GGUF export in llama.cpp, if that is installed, and raise if it fails."""
    if not shutil.which("llama-server"):
        command = f"treadle verify {shlex.quote(str(export))}"
        how = f"run `{command} --in ollama`" if shutil.which("ollama") else f"install llama.cpp and run `{command}`"
        terminal.say(f"It is not checked, since llama-server is not on the PATH. To check it, {how}.")
        return
    from treadle.verification.exports.checks import check_export

    terminal.say("Checking it in llama.cpp (--no-verify skips this).")
    failed = []
    for check in check_export(export, trust_remote_code=trust_remote_code):
        terminal.say(str(check))
        if check.status == "fail":
            failed.append(check.name)
    if failed:
        message = f"{export} is written, but it failed in llama.cpp ({', '.join(failed)})"
        if push_command:
            message += f", and was not pushed. To push it all the same, run `{push_command}`"
        raise TreadleError(message)


def _push_existing(folder: Path, name: str, public: bool, with_system: bool) -> None:
    """Upload an export, or a run's result."""
    from treadle.runs.export.push import push_export
    from treadle.runs.result import model_to_ask

    with model_to_ask(str(folder)) as result:
        if result.note:
            terminal.say(result.note)
        url = push_export(Path(result.name), name, private=not public, with_system=with_system, given=folder)
    terminal.say(f"Pushed to {url}")
