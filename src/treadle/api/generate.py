"""`treadle.generate`."""

import os
from collections.abc import Sequence
from typing import Any


def generate(
    model: str | os.PathLike[str],
    prompt: str,
    *,
    system: str | None = None,
    max_tokens: int = 256,
    temperature: float = 0.0,
    precision: str = "auto",
    trust_remote_code: bool = False,
    threshold: float | None = None,
    images: Sequence[Any] = (),
    videos: Sequence[Any] = (),
    audios: Sequence[Any] = (),
) -> str:
    """Return one answer from a run folder, an export or a hub name. `threshold` is a diffusion model's.

    Media are paths, addresses or bytes. They go where the prompt says `<image>`, `<video>` or `<audio>`, or before it.
    """
    from treadle.api.open_model import open_model
    from treadle.sampling.chat import Chat, GenerationOptions

    options = GenerationOptions(max_tokens, temperature, threshold=threshold)
    media = {"images": images, "videos": videos, "audios": audios}
    with open_model(os.fspath(model), trust_remote_code, system=system, precision=precision) as loaded:
        return Chat(loaded).answer(prompt, options, media=media).text
