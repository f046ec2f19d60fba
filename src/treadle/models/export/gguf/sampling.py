"""A model's generation config as the default sampling of llama.cpp and Ollama.

Without it they would sample at a temperature of 0.8 from the top 40 tokens, and Ollama would penalise repeats.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

from gguf import GGUFWriter


@dataclass(frozen=True)
class Sampling:
    """Sampling settings, by transformers' names. Each default is the value at which it does nothing."""

    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1

    @classmethod
    def of(cls, generation: dict[str, Any]) -> Self:
        """Return what a generation config asks for. Without `do_sample` that is greedy."""
        given = {each.name: generation[each.name] for each in fields(cls) if generation.get(each.name) is not None}
        return cls(**given if generation.get("do_sample") else given | {"temperature": 0})

    def write(self, writer: GGUFWriter) -> None:
        """Add the keys that llama.cpp reads."""
        writer.add_float32("general.sampling.temp", self.temperature)
        writer.add_int32("general.sampling.top_k", int(self.top_k))
        writer.add_float32("general.sampling.top_p", self.top_p)
        writer.add_float32("general.sampling.min_p", self.min_p)
        writer.add_float32("general.sampling.penalty_repeat", self.repetition_penalty)

    @property
    def ollama_parameters(self) -> dict[str, float]:
        return {name.replace("repetition", "repeat"): value for name, value in vars(self).items()}
