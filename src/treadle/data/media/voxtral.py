"""Voxtral's processor, called as the others are.

The stock one takes audio only in a whole conversation, which it hands to mistral-common. This one gives the same tokens
and features for one clip.
"""

from dataclasses import dataclass
from typing import Any

BEGIN_AUDIO = "[BEGIN_AUDIO]"


@dataclass(frozen=True)
class VoxtralClips:
    """Processes a clip of any length, in the chunks of 30 seconds that the encoder takes."""

    tokenizer: Any
    feature_extractor: Any
    audio_token: str
    tokens_per_chunk: int

    @classmethod
    def of(cls, stock: Any, encoder_config: Any) -> "VoxtralClips":
        # The projector joins consecutive outputs of the encoder into rows of `intermediate_size`.
        outputs_per_token = encoder_config.intermediate_size // encoder_config.hidden_size
        tokens_per_chunk = encoder_config.max_source_positions // outputs_per_token
        return cls(stock.tokenizer, stock.feature_extractor, stock.audio_token, tokens_per_chunk)

    def __call__(self, text: list[str], audio: list[Any], **tokenizer_options: Any) -> dict[str, Any]:
        extractor = self.feature_extractor
        (spectrogram,) = extractor(
            audio,
            sampling_rate=extractor.sampling_rate,
            padding=True,
            truncation=False,
            pad_to_multiple_of=extractor.n_samples,
            return_tensors="pt",
        )["input_features"]
        chunks = spectrogram.unflatten(1, (-1, extractor.nb_max_frames)).transpose(0, 1).contiguous()
        expanded = BEGIN_AUDIO + self.audio_token * (len(chunks) * self.tokens_per_chunk)
        placeholder = text[0].replace(BEGIN_AUDIO, "")  # some templates write it, and some leave it to the processor
        tokens = self.tokenizer([placeholder.replace(self.audio_token, expanded)], **tokenizer_options)
        return {"input_ids": tokens["input_ids"], "input_features": chunks}
