"""What becomes of a row: its samples, or the reason why it is dropped."""

from dataclasses import dataclass, field

from treadle.data.sample import Sample

# Reasons to drop a row.
UNREADABLE = "unreadable"
MALFORMED = "malformed"
REFUSED = "refused by the template"
UNKNOWN_ID = "unknown token id"
MASKED = "mask token in the text"
BAD_MEDIA = "bad media"
LEFT_OUT = "left out by data.transform"
TOO_LONG = "too long"
NOTHING_LEFT = "no supervised token after truncation"
NO_DIFFERENCE = "pair without a difference"

# Notes on a row that is kept.
TRUNCATED = "truncated"
SHORTENED = "cut to whole turns"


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
