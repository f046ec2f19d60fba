"""From a request's body to its calls. This may take long for a large body, so it runs off the event loop."""

from dataclasses import replace
from typing import Any

from treadle.data.formats.prompting import Question
from treadle.data.rows import BadRow, brief
from treadle.sampling.sampler import SamplingParams
from treadle.serving import limits
from treadle.serving.calls import TOOL_NAME, Call, ToolChoice
from treadle.serving.errors import invalid, unsupported
from treadle.serving.requests.bodies import Body, ChatBody, TextBody, read_body
from treadle.serving.requests.messages import read_conversation, with_variables
from treadle.serving.served_model import ServedModel

# The block decoder has no place for these.
LEFT_TO_RIGHT_ONLY = ("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "logprobs")


def parse_chat(data: bytes, model: ServedModel) -> tuple[Body, list[Call]]:
    """Read the body of /v1/chat/completions."""
    body = read_body(data, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs logprobs: true")
    call = _with_settings(body, model)
    tool_choice = _tool_choice(body, model)
    conversation = with_variables(read_conversation(body), body, model.encoder.template)
    if any(message.calls for message in conversation.messages) and not model.shows_calls:
        raise invalid("messages", "the chat template does not print tool calls, so the model would not see these")
    conversation = model.media_sources.read(conversation, model.limits.body_bytes)
    try:
        prompt = model.prompting.apply(Question(conversation))
    except BadRow as problem:
        raise invalid("messages", str(problem)) from None
    call = replace(
        call,
        prompt=prompt,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        top_log_probs=body.top_logprobs if body.logprobs else None,
        tool_choice=tool_choice,
    )
    return body, [call]


def parse_text(data: bytes, model: ServedModel) -> tuple[Body, list[Call]]:
    """Read the body of /v1/completions."""
    body = read_body(data, TextBody)
    given = body.prompt
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_several else [given]
    if len(prompts) * body.n > limits.MAX_CHOICES:
        raise invalid("prompt", f"the number of prompts times n may be at most {limits.MAX_CHOICES}")
    for prompt in prompts:
        if isinstance(prompt, list):
            model.check_length(len(prompt), "prompt")
            _check_tokens(prompt, model, "prompt")
        elif not isinstance(prompt, str):
            raise invalid("prompt", f"it should be text, token ids, or a list of either, not {brief(prompt)}")
    if not body.max_tokens and not body.echo:
        raise invalid("max_tokens", "0 needs echo: true")
    call = _with_settings(body, model)
    call = replace(call, chat=False, max_tokens=body.max_tokens, top_log_probs=body.logprobs, echo=body.echo)
    return body, [replace(call, prompt=prompt) for prompt in prompts]


def _with_settings(body: ChatBody | TextBody, model: ServedModel) -> Call:
    """Return a call with the settings that both endpoints share, and no prompt yet."""
    if model.mask is not None:
        for key in LEFT_TO_RIGHT_ONLY:
            if getattr(body, key) != type(body).model_fields[key].default:
                raise unsupported(key, "it is not supported for a diffusion model")
    _check_tokens(body.stop_token_ids, model, "stop_token_ids")
    params = SamplingParams(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0) if body.top_k < model.encoder.vocabulary else 0,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=_logit_bias(body.logit_bias, model),
    )
    return Call(
        prompt="",
        seed=None if body.seed is None else body.seed % 2**62,
        count=body.n,
        params=params,
        stop_strings=tuple(filter(None, body.stop)),
        stop_ids=tuple(body.stop_token_ids),
        ignore_eos=body.ignore_eos,
    )


def _check_tokens(tokens: list[Any], model: ServedModel, param: str) -> None:
    vocabulary = model.encoder.vocabulary
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise invalid(param, f"{brief(token)} is not a token id of this model, from 0 to {vocabulary - 1}")
        if token == model.mask:
            raise invalid(param, f"{token} is this diffusion model's mask token")


def _logit_bias(given: dict[str, Any], model: ServedModel) -> tuple[tuple[int, float], ...]:
    if len(given) > limits.MAX_BIASES:
        raise invalid("logit_bias", f"it may have at most {limits.MAX_BIASES} tokens")
    biases = {int(key) if key.isdecimal() and len(key) < 10 else key: bias for key, bias in given.items()}
    _check_tokens(list(biases), model, "logit_bias")
    for bias in biases.values():
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise invalid("logit_bias", f"a bias should be a number from -100 to 100, not {brief(bias)}")
    return tuple((int(token), float(bias)) for token, bias in biases.items())


def _tool_choice(body: ChatBody, model: ServedModel) -> ToolChoice:
    match body.tool_choice:
        case "auto" | "none" | "required" as word:
            name = None
        case {"type": "function", "function": {"name": str(name)}}:
            word = "required"
        case other:
            raise invalid("tool_choice", f"it should be auto, none, required or a function, not {brief(other)}")
    if not body.tools:
        if word == "required":
            raise invalid("tool_choice", "it demands a call, and the request has no tools")
        return ToolChoice()
    if isinstance(model.parser, str):
        raise unsupported("tools", f"{model.parser}; train the model with another, in data.chat_template")
    names = [tool["function"].get("name") for tool in body.tools if isinstance(tool.get("function"), dict)]
    if name is not None and (name not in names or not TOOL_NAME.fullmatch(name)):
        raise invalid("tool_choice", f"{brief(name)} should be one of the tools, with a name of letters and digits")
    return ToolChoice(word != "none", word == "required", name, body.parallel_tool_calls and name is None)
