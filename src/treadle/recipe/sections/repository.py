"""The name of a repository on the hub, as `output.hub` and `--push` give it."""

import re
from dataclasses import dataclass
from typing import Self

PART = r"\w(?:[\w.-]{0,94}\w)?"
NAME = re.compile(rf"(?:(?P<owner>{PART})/)?(?P<name>{PART})(?<!\.git)(?:@(?P<branch>{PART}(?:/{PART})*))?", re.ASCII)
TOKEN = re.compile(r"hf_[A-Za-z0-9]{30}")


@dataclass(frozen=True)
class Repository:
    """`OWNER/NAME@BRANCH`. Without an owner it is the token's user's, and without a branch it is the main one."""

    owner: str | None
    name: str
    branch: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the parts of a name, or raise ValueError. The message does not repeat what may hold a token."""
        if TOKEN.search(text):
            raise ValueError("should be a repository's name, and this is a token. Give that with `hf auth login`")
        match = NAME.fullmatch(text)
        if not match or "--" in text or ".." in text:
            raise ValueError(
                "should be OWNER/NAME or OWNER/NAME@BRANCH, each of up to 96 letters, digits and `_`, with single "
                "`-` and `.` between them"
            )
        return cls(match["owner"], match["name"], match["branch"])

    @property
    def id(self) -> str:
        """The name that huggingface_hub takes."""
        return f"{self.owner}/{self.name}" if self.owner else self.name

    def is_model(self, model: str) -> bool:
        """Return whether this is the model `OWNER/NAME`, on its main branch, or `OWNER/NAME@BRANCH`."""
        name, _, branch = model.partition("@")
        return self.id.lower() == name.lower() and (self.branch or "main") == (branch or "main")


def check_repository(text: str) -> str:
    """Return the text if it names a repository."""
    Repository.parse(text)
    return text
