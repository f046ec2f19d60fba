"""Images, video and sound, and the parts of a model that take them in."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue

from treadle.recipe.sections.values import Count, Name, NonNegative, Positive, Section, listed

TOWERS = ("vision", "audio", "projector")


def _parts(value: Any) -> Any:
    if isinstance(value, bool):
        return TOWERS if value else ()
    return listed(value)


class TowerSettings(Section):
    """The `towers` section: the vision and audio encoders, and their projector."""

    freeze: Annotated[tuple[Literal["vision", "audio", "projector"], ...], BeforeValidator(_parts)] = ()
    """Which of `vision`, `audio` and `projector` are not trained, and get no adapters. `true` is all."""
    lr: NonNegative | None = None
    """The towers' peak learning rate, if not `optimizer.lr`."""


class MediaSettings(Section):
    """The `media` section: how images and clips are found and decoded."""

    dir: Name | None = None
    """Where relative paths start. Next the data file's folder is tried, and then the working directory."""
    max_pixels: Count | None = None
    """A larger image is scaled down to this before the model's processor sees it."""
    video_max_pixels: Count | None = None
    """A larger frame of a video is scaled down to this."""
    fps: Positive = 2
    """Frames taken from each second of a video. A list of frames is taken to have this rate."""
    max_frames: Annotated[Count, Field(ge=2)] = 128
    """A longer video gets this many, evenly spread."""
    max_seconds: Positive = 600
    """A longer video or sound makes its row a bad one."""
    max_mb: Positive = 512
    """A file of more megabytes makes its row a bad one."""
    video_sound: bool = True
    """A model that hears gets each video's sound too."""
    processor: dict[str, JsonValue] = {}
    """Settings of the model's processor, such as `{do_image_splitting: false}`. The export has them too."""
