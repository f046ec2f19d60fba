"""What becomes of a row: its samples, or the reason why it is dropped."""

from dataclasses import dataclass, field

from treadle.data.sample import Sample

# Reasons to drop a row.
UNREADABLE = "unreadable"
MALFORMED = "malformed"
REFUSED = "refused by the template"
UNKNOWN_ID = "unknown token id"
MASKED = "mask token in the text"
PADDED = "padding token in the text"
BAD_MEDIA = "bad media"
LEFT_OUT = "left out by data.transform"
TOO_LONG = "too long"
NOTHING_LEFT = "no supervised token after truncation"
NO_DIFFERENCE = "pair without a difference"

# Notes on a row that is kept.
TRUNCATED = "truncated"
SHORTENED = "cut to whole turns"

# Notes on a kept row that also cause a warning.
UNTEMPLATED = "prompt without the chat template"
RAW_PROMPT = "asked without the chat template"
RAW_PAIR = "pair without the chat template"
TOOLS_UNSHOWN = "tools that the template does not show"
BEYOND_CONTEXT = "longer than the model's context"
WARNINGS = {
    RAW_PROMPT: "string prompts are continued as raw text, though this is a chat model; to ask each as the user's "
    "turn, set data.columns: {user: prompt}",
    UNTEMPLATED: "string prompts are trained as raw text, though this is a chat model; to make each row a chat, set "
    "data.columns: {user: prompt, assistant: completion}",
    RAW_PAIR: "pairs of whole texts are trained as raw text, though this is a chat model; to use its template, make "
    "chosen and rejected lists of messages in a data.transform",
    TOOLS_UNSHOWN: "the chat template does not print the rows' tools, so the model will not see their definitions",
    BEYOND_CONTEXT: "data.max_length lets samples be longer than the model was made for; to lengthen its context, "
    "set rope_scaling and max_position_embeddings in model.config",
}


@dataclass(slots=True)
class RowOutcome:
    """What became of one row."""

    number: int  # the row's number in its file
    samples: list[Sample] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)  # how a kept row was changed
    reason: str = ""  # why it is dropped, if it is
    detail: str = ""
    looked: list[str] = field(default_factory=list)  # the paths that were searched for its media
    part: int = 0  # its index among the rows that data.transform made from one
    lost: float = 0  # the fraction of its answers that were lost to the length limit
    length: int = 0  # the limit that would have kept them all
