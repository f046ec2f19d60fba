"""Stock transformers and PEFT, which load an export as its model card shows."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.template import CLOCK, ChatTemplate
from treadle.models.stock import Model
from treadle.recipe.adapter_folder import is_adapter
from treadle.runs.export.model_card import DECODING_CONFIGS
from treadle.runtime.errors import first_line
from treadle.runtime.extras import import_bitsandbytes
from treadle.verification.exports.export import Export
from treadle.verification.exports.programs.connection import ProgramFailed, Refused
from treadle.verification.exports.programs.program import TOP_TOKENS, Answer, Case, SeenPrompt, Step, chat_body

GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}


class StockTransformers:
    name = "transformers"
    rounding = 2e-5  # fp32, with sums in another order
    stop_advice = "it stops on the eos_token_id of generation_config.json"

    def __init__(self, export: Export, encoder: Encoder, with_model: bool) -> None:
        """Load the export's tokenizer, and `with_model` its weights too, in fp32 on the CPU."""
        folder = export.folder
        self._template = encoder.template
        self._variables = export.template_variables
        self._clock = "" if export.has_settings_built_in else CLOCK  # the date of training, in place of today's
        self.stop_evidence = "forced to write it" if with_model else "by generation_config.json"
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=export.trust_remote_code
            )
            self._generation = hub.read_generation_config(folder, hub.model_config(export.model_settings))
            self.model = _load(export, len(self._tokenizer)) if with_model else None
        except Exception as error:  # another library's loaders fail in many ways
            raise ProgramFailed(f"transformers does not load {folder}: {first_line(error)}") from None
        if self.model:
            self.model.generation_config = self._generation  # PEFT would leave the base model's

    def read(self, case: Case) -> SeenPrompt:
        if isinstance(case.sent, str):
            ids = self._tokenizer(case.sent)["input_ids"]
            return SeenPrompt(len(ids), ids, case.sent)
        body = chat_body(case.sent)
        if isinstance(self._template, ChatTemplate):  # a user writes messages in the form that the template reads
            body = chat_body(self._template.adapt(case.sent), self._template.message_format)
        try:
            source = self._tokenizer.get_chat_template(None, body.get("tools"))
            text = self._tokenizer.apply_chat_template(
                body["messages"],
                tools=body.get("tools"),
                chat_template=self._clock + source,
                add_generation_prompt=True,
                tokenize=False,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise Refused(f"the chat template says: {first_line(error)}") from None
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]  # as `apply_chat_template` does
        return SeenPrompt(len(ids), ids, text)

    def answer(self, case: Case, seen: SeenPrompt) -> Answer | None:
        if self.model is None:
            return None
        output = self._generate(case.ids, case.answer_tokens, output_logits=True)
        tokens = output.sequences[0, len(case.ids) :].tolist()
        steps = []
        for token, logits in zip(tokens, output.logits, strict=True):
            top = logits[0].log_softmax(-1).topk(TOP_TOKENS)
            steps.append(Step((token,), dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))))
        return Answer(steps, len(tokens) < case.answer_tokens or tokens[-1] in self._named_stops)

    def stops_on(self, token: int) -> bool:
        if self.model is None:
            return token in self._named_stops

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            return torch.zeros_like(scores).index_fill(-1, torch.tensor([token]), 1)

        prompt = self._tokenizer("Hello")["input_ids"]
        return len(self._generate(prompt, 2, logits_processor=[force]).sequences[0]) == len(prompt) + 1

    def stop_strings(self) -> list[str]:
        stops = self._generation.stop_strings or []
        return [stops] if isinstance(stops, str) else list(stops)

    def lacks_tools(self, refusal: Refused) -> bool:
        return False

    @property
    def _named_stops(self) -> list[int]:
        named = self._generation.eos_token_id
        return named if isinstance(named, list) else [named]

    def _generate(self, prompt: list[int], length: int, **options: Any) -> Any:
        assert self.model is not None
        ids = torch.tensor([prompt])
        return self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=length,
            tokenizer=self._tokenizer,
            return_dict_in_generate=True,
            **GREEDY,
            **options,
        )


def _load(export: Export, tokens: int) -> Model:
    """Return the stock model. An adapter is loaded and merged by PEFT."""
    settings = export.model_settings
    folder = hub.fetch(settings, weights=True)
    trust = {"trust_remote_code": export.trust_remote_code}
    base_config = export.folder / hub.BASE_CONFIG
    config = transformers.AutoConfig.from_pretrained(base_config if base_config.is_file() else folder, **trust)
    options = _loading_options(folder, config)
    model = hub.auto_class(config).from_pretrained(folder, config=config, **options, **trust)
    if not is_adapter(export.folder):
        return model

    import_bitsandbytes()
    from peft import PeftModel

    if tokens > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return PeftModel.from_pretrained(model, str(export.folder)).merge_and_unload().eval()


def _loading_options(folder: Path, config: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": torch.float32, "use_safetensors": True, "use_kernels": False}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # its SDPA path has no cap
    quantization = hub.read_quantization(folder)
    if quantization and (decoding := DECODING_CONFIGS.get(quantization.format)):
        options["quantization_config"] = getattr(transformers, decoding)(dequantize=True)
    return options
