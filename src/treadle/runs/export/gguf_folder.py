"""Writes a GGUF export: the model for llama.cpp, a Modelfile for Ollama, and what `verify` compares them with."""

from dataclasses import dataclass
from pathlib import Path

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.portable.prompt import PortablePrompt
from treadle.data.chat.template import QUESTION
from treadle.data.formats.prompting import Prompting, Question
from treadle.data.messages.conversation import Conversation
from treadle.models.export import metadata, source_files
from treadle.models.export.gguf.sampling import Sampling
from treadle.models.export.gguf.vocabulary import Vocabulary
from treadle.models.export.gguf.writer import Metadata, check_supported, write_adapter, write_model
from treadle.objectives.objective import HEAD_FILE
from treadle.recipe.adapter_folder import is_adapter
from treadle.runs.export.exportable import Exportable, RunStep, encoder_of, open_preferring_the_run
from treadle.runs.export.model_card import gguf_card
from treadle.runs.export.modelfile import context_length, modelfile
from treadle.runs.export.origins import run_around, stamp_of, write_stamp
from treadle.runs.export.writer import Exported, check_destination, staging_for
from treadle.runs.folder import RunFolder
from treadle.runs.ownership import CARD, move_in
from treadle.runtime import terminal
from treadle.runtime.errors import InputError
from treadle.runtime.file_names import GGUF_ADAPTER, GGUF_BASE, GGUF_MODEL, GGUF_TOKENIZER, MODELFILE


@dataclass(frozen=True)
class GgufOptions:
    """What a user chooses about a GGUF export."""

    quant: str = "f16"
    as_adapter: bool = False
    with_system: bool = True  # whether the run's system message is written into it, as the default one


def export_gguf(run: Path, out: Path, step: int | None, model: str | None, options: GgufOptions) -> Exported:
    """Write a run's result or checkpoint, or the folder of a model or an adapter, into a new or empty folder.

    All that can be refused is refused before the first file is written.
    """
    check_destination(out, dtype=None)
    with open_preferring_the_run(run, step, model) as opened:
        _check_exportable(opened, options)
        prompting, encoder = _prompting_and_encoder(opened, options.with_system)
        prompt = PortablePrompt.of(encoder, prompting)
        rows = opened.source.config.get_text_config().vocab_size
        plain_prompt = "" if prompting.templated else str(prompting.apply(Question(Conversation((QUESTION,)))))
        vocabulary = Vocabulary.of(
            encoder.tokenizer, rows, encoder.stop_ids, prompt.adds_bos, prompting.templated, plain_prompt
        )
        context = context_length(opened.source.config, encoder.max_length, _trained_length(opened))
        sampling = Sampling.of(hub.read_object(opened.prompting_folder / "generation_config.json"))

        terminal.say(f"Writing the weights in {options.quant}.", err=True)
        with staging_for(out.resolve(), opened) as staging:
            contents = (opened.weights, Metadata(opened.name, vocabulary, prompt.jinja, sampling), options.quant)
            if options.as_adapter:
                rounding_note = write_adapter(staging / GGUF_BASE, staging / GGUF_ADAPTER, *contents)
                instructions = modelfile(prompt, encoder, sampling, GGUF_BASE, GGUF_ADAPTER, context)
            else:
                rounding_note = write_model(staging / GGUF_MODEL, *contents)
                instructions = modelfile(prompt, encoder, sampling, GGUF_MODEL, None, context)
            (staging / MODELFILE).write_text(instructions, encoding="utf-8", newline="")
            _write_tokenizer(staging / GGUF_TOKENIZER, opened, prompting, encoder.stop_ids)
            source_files.copy_licences(opened.source.folder, staging)
            card = gguf_card(opened, prompting, options.quant, options.as_adapter, context)
            (staging / CARD).write_text(card, encoding="utf-8", errors="backslashreplace")
            write_stamp(staging, step=opened.step, format="gguf", quant=options.quant, id=opened.id)
            move_in(staging, out.resolve())
        notes = [rounding_note, *vocabulary.notes, *prompt.notes, _system_note(prompting), _head_note(opened)]
        notes += vocabulary.hidden_token_notes(opened.source.new_tokens, str(encoder.tokenizer.chat_template))
        notes.append(_unmeasured_note(opened, options.quant))
    note = "\n".join(filter(None, notes)) or None
    return Exported(out, opened.chosen, note, opened.given, opened.source.trust_remote_code)


def _check_exportable(opened: Exportable, options: GgufOptions) -> None:
    if (opened.prompting_folder / hub.DIFFUSION).is_file():
        raise InputError("format: llama.cpp and Ollama do not decode block diffusion; export it as safetensors")
    if options.as_adapter and not opened.weights.adapter:
        raise InputError(f"--no-merge needs the folder of a LoRA run, and {opened.given} is not one; leave it out")
    check_supported(opened.weights, options.quant, options.as_adapter)


def _prompting_and_encoder(opened: Exportable, with_system: bool) -> tuple[Prompting, Encoder]:
    """Return how the export is to be prompted, which is as `treadle generate` prompts the model."""
    trained = opened.prompting
    system = trained.system if with_system else None
    withheld = trained.system_withheld or (bool(trained.system) and not with_system)
    prompting = trained.shared().model_copy(update={"system": system, "system_withheld": withheld})
    return encoder_of(opened.prompting_folder, opened.source, prompting)


def _trained_length(opened: Exportable) -> int:
    """Return the length of the run's longest sample, or 0 if that is unknown. A model's folder may lie in its run's."""
    if isinstance(opened, RunStep):
        return opened.checkpoint.state.inputs.context
    run = run_around(opened.path)
    inputs = RunFolder(run).recorded_inputs() if run else None
    return inputs.context if inputs else 0


def _write_tokenizer(out: Path, opened: Exportable, prompting: Prompting, stop_ids: list[int]) -> None:
    """Write what treadle needs to build the prompts of training, so that `verify` works without the run."""
    out.mkdir()
    source_files.copy_tokenizer_files(opened.prompting_folder, out)
    source_files.copy_prompting_files(opened.prompting_folder, out)
    prompting.write(out)
    metadata.write_config(out, opened.source, dtype=None, experts=None)
    generation = hub.read_generation_config(out, opened.source.config)
    generation.eos_token_id = stop_ids
    generation.to_json_file(out / "generation_config.json")


def _system_note(prompting: Prompting) -> str | None:
    if prompting.system:
        return "The run's system message is in the export, as its default. To share it without, give --no-system."
    if prompting.system_withheld:
        return "It was trained with a system message, which is not in the export. Send that with each request."
    return None


def _unmeasured_note(opened: Exportable, quant: str) -> str | None:
    """Say so if a trained folder is rounded to 16 bits, with no checkpoint from which to measure the loss."""
    if isinstance(opened, RunStep) or quant not in ("f16", "bf16"):
        return None
    if not (stamp_of(opened.path) or is_adapter(opened.path)):
        return None
    return (
        f"Rounding to {quant} can lose a small update, and how much is measured only when the run's folder is "
        "exported. --quant f32 keeps it all."
    )


def _head_note(opened: Exportable) -> str | None:
    has_head = bool(opened.head) if isinstance(opened, RunStep) else (opened.path / HEAD_FILE).is_file()
    if has_head:
        return "GGUF has no place for the objective's own head, so the export is the language model alone."
    return None
