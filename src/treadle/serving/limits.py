"""The limits on what clients may ask. A request past one gets a quick 4xx."""

from dataclasses import dataclass

MAX_NESTING = 64  # of the body's JSON
MAX_CHOICES = 128  # prompts times `n`
MAX_MESSAGES = 4096
MAX_PARTS = 256  # of one message's content, and its tool calls
MAX_TOOLS = 512
MAX_STOPS = 16
MAX_STOP_LENGTH = 256  # characters
MAX_TOP_LOG_PROBS = 20
MAX_BIASES = 1024
MAX_MEDIA = 32  # images and sounds in one request
MAX_PIXELS = 1 << 25  # of one image


@dataclass(frozen=True)
class Limits:
    """The limits that depend on the server's use."""

    requests: int = 256  # running or queued. One more gets a 429
    body_bytes: int = 16 << 20  # also of all the media that one request names by path or address
    client_seconds: float = 60  # for a client to send its body, or to take the next piece of an answer
    # If set, an answer is held back until it is whole, and the client gets a line break this often meanwhile. Its
    # time-out for a read then never expires, but a failure after the first one cannot have its status.
    keep_alive_seconds: float | None = None
