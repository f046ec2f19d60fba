"""Refusing the sampling settings that vLLM would change, or for which it gives other log-probabilities."""

from treadle.runtime.errors import InputError
from treadle.sampling.sampler import SamplingParams
from treadle.sampling.vllm.server import Server

# vLLM refuses a value outside these, or moves it into them without a word.
RANGES = {
    "temperature": (0.01, 2),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "logit_bias": (-100, 100),
}
IGNORED_WHEN_GREEDY = ("top_p", "top_k", "min_p")


def check_params(params: SamplingParams, server: Server, section: str = "") -> None:
    """Raise InputError unless the server can follow `params` exactly. `section` goes before a setting's name.

    A completion's log-probabilities are those after the temperature and before any filter. vLLM reports those from
    before both or after both, as it was started.
    """
    temperature = params.temperature or 1  # a greedy completion has the model's own log-probabilities
    values = [
        ("temperature", temperature),
        ("presence_penalty", params.presence_penalty),
        ("frequency_penalty", params.frequency_penalty),
        *(("logit_bias", bias) for _, bias in params.logit_bias),
    ]
    for name, value in values:
        low, high = RANGES[name]
        if not low <= value <= high:
            raise InputError(f"{section}{name}: vLLM takes values from {low} to {high}, not {value:g}")

    filters = [name for name in params.filters if params.temperature or name not in IGNORED_WHEN_GREEDY]
    if filters and (temperature != 1 or server.has_processed_log_probs()):
        raise InputError(
            f"{section}{filters[0]}: {server.name} reports the log-probabilities from before a filter only at "
            f"{section}temperature: 1, and with --logprobs-mode raw_logprobs"
        )
    if temperature != 1 and not server.has_processed_log_probs():
        raise InputError(
            f"{section}temperature: the log-probabilities of {server.name} ignore it; start it with "
            "--logprobs-mode processed_logprobs"
        )
