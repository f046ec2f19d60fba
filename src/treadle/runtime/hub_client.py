"""The requests of an upload. `hub/upload.py` runs them in a worker process.

There they can have time-outs, which huggingface_hub offers only for a whole process, and can be killed at any moment.
This module is apart from `hub/` so that the worker starts without importing transformers.
"""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    constants,
    get_session,
    set_client_factory,
)
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import logging, parse_ratelimit_headers

from treadle.runtime.errors import first_line

BUSY = (408, 429)  # like any 5xx, these may pass
RACED = (409, 412)  # another commit came first
XET_REFUSAL = re.compile(r"client error \((?P<answer>(?P<status>4\d\d)[^)]*)\)")  # hf_xet gives only a text


@dataclass
class RequestFailed(Exception):
    """A request that failed. Its text has no address, since those of large files are signed."""

    cause: str
    transient: bool  # whether it is worth trying again
    status: int | None = None
    wait: float | None = None  # the seconds that the hub asked for

    def __post_init__(self) -> None:
        self.args = (self.cause, self.transient, self.status, self.wait)  # for pickle


@dataclass(frozen=True)
class Branch:
    """A repository's branch, as it is on the hub now."""

    head: str
    files: dict[str, str]  # for each file, the title of the last commit that changed it


@dataclass(frozen=True)
class Commit:
    """The changes that one commit makes, by the files' names in the repository."""

    title: str
    add: Mapping[str, Path | bytes]
    delete: list[str] = field(default_factory=list)
    copy: dict[str, str] = field(default_factory=dict)  # each new name, and the file's name before this commit
    notes: list[str] = field(default_factory=list)  # for the user


class HubClient:
    """huggingface_hub's calls for one account. Each raises only `RequestFailed`."""

    def __init__(self, endpoint: str, token: str, timeout: float) -> None:
        self._api = HfApi(endpoint=endpoint, token=token)
        self._token = token
        logging.set_verbosity_error()  # its warnings show signed addresses
        _install_hooks(timeout)

    def account(self) -> dict[str, Any]:
        """Return the token's user, with their organisations and the token's permissions."""
        with self._explained():
            return dict(self._api.whoami())

    def is_private(self, repository: str) -> bool | None:
        """Return whether a repository is private, or None if the token sees no such repository."""
        with self._explained():
            try:
                return bool(self._api.model_info(repository).private)
            except RepositoryNotFoundError:
                return None

    def check_writable(self, repository: str) -> None:
        """Raise unless the token may write to a repository that exists."""
        with self._explained():
            try:
                self._api.auth_check(repository, write=True)
            except HfHubHTTPError as error:
                if error.response.status_code != 404:  # another server at HF_ENDPOINT may not offer this check
                    raise

    def create(self, repository: str, private: bool) -> str:
        """Create a repository unless it exists, and return its name with its owner."""
        with self._explained():
            return str(self._api.create_repo(repository, private=private, exist_ok=True).repo_id)

    def open_branch(self, repository: str, branch: str | None) -> Branch:
        """Create a branch unless it exists, and list it. None is the main branch."""
        with self._explained():
            if branch:
                self._api.create_branch(repository, branch=branch, exist_ok=True)
            head = self._api.model_info(repository, revision=branch).sha
            tree = self._api.list_repo_tree(repository, revision=branch, recursive=True, expand=True)
            files = [entry for entry in tree if isinstance(entry, RepoFile)]
        return Branch(head or "", {file.path: file.last_commit.title if file.last_commit else "" for file in files})

    def commit(self, repository: str, branch: str | None, parent: str, commit: Commit) -> None:
        """Upload the files and commit them, provided that `parent` is still the branch's head."""
        with self._explained():
            additions = [CommitOperationAdd(name, content) for name, content in commit.add.items()]
            copies = [CommitOperationCopy(old, new) for new, old in commit.copy.items()]
            deletions = [CommitOperationDelete(name) for name in commit.delete]
            # Otherwise a .gitignore in the repository would silently leave files out.
            self._api.preupload_lfs_files(
                repository, additions, revision=branch, free_memory=False, gitignore_content="# nothing\n"
            )
            self._api.create_commit(
                repository,
                [*copies, *additions, *deletions],
                commit_message=commit.title,
                revision=branch,
                parent_commit=parent or None,
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's errors share no base
            failure = _as_failure(error)
            cause = re.sub(r"https?://\S+", "...", failure.cause.replace(self._token, "..."))
            raise RequestFailed(cause, failure.transient, failure.status, failure.wait) from None


def _install_hooks(timeout: float) -> None:
    """Give every request of this process a time-out, and raise at an answer that says to come back later."""
    stock = get_session()

    def limit(request: Any) -> None:
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), timeout)

    def new_session() -> Any:
        hooks: dict[str, Any] = {"request": [*stock.event_hooks["request"], limit], "response": [_raise_if_busy]}
        return type(stock)(event_hooks=hooks, follow_redirects=True)  # httpx's or httpx2's, by the client's version

    set_client_factory(new_session)


def _raise_if_busy(response: Any) -> None:
    """Leave the waiting to our caller. The client retries only some requests, and waits for as long as it is told."""
    status = response.status_code
    if status < 500 and status not in BUSY:
        return
    wait = _asked_wait(response)
    if response.request.method == "PUT" and wait is None:
        return  # the client sends this part of a large file again, which is cheaper than the whole file
    raise RequestFailed(f"the hub answered {status} {response.reason_phrase}", True, status, wait)


def _asked_wait(response: Any) -> float | None:
    """Return the seconds that a `RateLimit` or `Retry-After` header asks for."""
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return float(limit.reset_in_seconds)
    retry_after = response.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


def _as_failure(error: BaseException) -> RequestFailed:
    """Return what went wrong, and whether it may pass."""
    match error:
        case RequestFailed():
            return error
        case RuntimeError(__cause__=Exception() as cause):  # how the client wraps the failure of one large file
            return _as_failure(cause)
        case HfHubHTTPError():
            status = error.response.status_code
            reason = f": {error.server_message.splitlines()[0]:.200}" if error.server_message else ""
            message = f"the hub answered {status} {error.response.reason_phrase}{reason}"
            return RequestFailed(message, status >= 500 or status in (*BUSY, *RACED), status)
        case ConnectionError() if refusal := XET_REFUSAL.search(str(error)):
            status = int(refusal["status"])
            if status == 404 and "xet-write-token" in str(error):
                constants.HF_HUB_DISABLE_XET = True
                return RequestFailed("this hub has no Xet storage, so LFS is used", True)
            return RequestFailed(f"the hub answered {refusal['answer']}", status in BUSY, status)
        case OSError(filename=str() as file):
            return RequestFailed(f"{file}: {error.strerror}", False)
        case ValueError():  # such as a model card that the hub does not accept
            return RequestFailed(" ".join(str(error).split())[:300], False)
        case _:
            return RequestFailed(f"no answer from the hub ({type(error).__name__}: {first_line(error):.200})", True)
