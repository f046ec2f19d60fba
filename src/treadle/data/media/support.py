"""What a model's config says about the media that it takes, and how they enter its decoder."""

from dataclasses import dataclass
from typing import Any, Self

# Config keys of the tokens whose embeddings a tower's output replaces.
PLACEHOLDER_TOKEN_KEYS = (
    "image_token_id",
    "image_token_index",
    "video_token_id",
    "video_token_index",
    "audio_token_id",
    "audio_token_index",
)
TOWER_CONFIGS = {"image": "vision_config", "video": "vision_config", "audio": "audio_config"}
# A processor's outputs that label each token: 0 for text, 1 for an image, 2 for a video and 3 for audio.
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
# The families that make their own attention masks from those labels, and whose masks treadle reproduces.
KNOWN_MASKS = ("gemma3", "gemma3n", "gemma4")
# A processor that returns one of these belongs to a model with its own attention pattern for images.
OWN_ATTENTION = {"token_type_ids", "cross_attention_mask"}


@dataclass(frozen=True)
class MediaSupport:
    """The facts about media that come from a model's config and not from its processor."""

    kinds: tuple[str, ...]  # those for which it has a tower. Its processor may take more
    placeholder_ids: tuple[int, ...]  # the tokens whose embeddings a tower's output replaces
    two_way: bool  # the tokens of an image or a frame attend to each other in both directions
    known_masks: bool  # it is one of `KNOWN_MASKS`
    interleaves_sound: bool  # a video's sound goes between its frames, and not after them
    fewest_tokens: int  # that an image or clip must have
    audio_config: Any

    @classmethod
    def of(cls, config: Any) -> Self:
        placeholders = (getattr(config, key, None) for key in PLACEHOLDER_TOKEN_KEYS)
        bidirectional = getattr(config.get_text_config(), "use_bidirectional_attention", None)
        return cls(
            kinds=tuple(kind for kind, key in TOWER_CONFIGS.items() if getattr(config, key, None)),
            placeholder_ids=tuple(token for token in placeholders if token is not None),
            two_way=config.model_type == "gemma3" or bidirectional == "vision",
            known_masks=config.model_type in KNOWN_MASKS,
            interleaves_sound=hasattr(config, "position_id_per_seconds"),
            fewest_tokens=2 if config.model_type == "mistral3" else 1,  # its code squeezes the tokens' axis away
            audio_config=getattr(config, "audio_config", None),
        )

    def reproduces_attention(self, processor_outputs: set[str]) -> bool:
        """Return whether treadle attends to media as the model does, given the names of its processor's outputs."""
        return self.known_masks or not (self.two_way or OWN_ATTENTION & processor_outputs)
