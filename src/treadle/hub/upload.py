"""Checks access to a repository on the hub, and makes one commit to it, with bounded retries."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from time import sleep
from typing import Any, TypeVar

from huggingface_hub import constants, get_token

from treadle.recipe.sections.repository import Repository
from treadle.runtime import terminal
from treadle.runtime.errors import InputError, TreadleError
from treadle.runtime.hub_client import Branch, Commit, HubClient, RequestFailed
from treadle.runtime.workers.worker import Worker, WorkerLost

T = TypeVar("T")
Say = Callable[[str], None]

LOG_IN = "Give a token that may write to it, with `hf auth login` or in HF_TOKEN, which comes first"
WRITING_ROLES = ("admin", "write", "contributor")  # in an organisation, these may create a repository


@dataclass(frozen=True)
class RetryPolicy:
    """How long the hub is waited for. Times are in seconds."""

    attempts: int
    first_wait: float  # before the second attempt. Each later wait is twice as long
    longest_wait: float  # a hub that asks for a longer one is given up on
    timeout: float  # for which a connection may be silent


CHECKING = RetryPolicy(attempts=3, first_wait=1, longest_wait=310, timeout=15)
UPLOADING = RetryPolicy(attempts=6, first_wait=2, longest_wait=310, timeout=120)  # rate limits last 5 minutes
# A last limit on each call, for a connection that trickles, and for hf_xet, which makes requests of its own.
CALL_SECONDS = 3600
SLOWEST_RATE = 100_000  # bytes a second, at which a commit's files add to that


class HubUnavailable(TreadleError):
    """The hub did not answer, or only with errors that may pass."""


class WrongRepository(InputError):
    """The repository is not to be uploaded to, so the same command would fail again."""


@dataclass(frozen=True)
class Uploaded:
    """A commit that is on the hub."""

    url: str
    notes: list[str]


def check_access(name: str, private: bool, needed: Sequence[str] = ()) -> None:
    """Refuse a repository that an upload could not be made to, or that holds a `needed` model. Nothing is created."""
    repository = parse_repository(name)
    with _connected(repository, CHECKING, progress=False) as call:
        account = _retrying(lambda: call("account"), CHECKING)
        owner = repository.owner or account["name"]
        full_name = f"{owner}/{repository.name}"
        _check_not_needed(repository, full_name, needed)
        is_private = _retrying(lambda: call("is_private", full_name), CHECKING)
        if _token_of(account).get("role") == "read":
            raise InputError(f"cannot push to {full_name}: the token may only read. {LOG_IN}")
        if is_private is None:
            _check_namespace(account, owner, full_name)
        else:
            _retrying(lambda: call("check_writable", full_name), CHECKING)
            _check_visibility(full_name, is_private, private)


def upload(
    name: str, private: bool, plan: Callable[[Branch], Commit], say: Say, progress: bool, needed: Sequence[str] = ()
) -> Uploaded:
    """Create the repository if need be, and make the commit that `plan` gives for what it holds.

    The commit is made whole or not at all. A later attempt does not send again the large files that have arrived.
    """
    repository = parse_repository(name)
    notes: list[str] = []  # of all attempts, since one whose answer was lost may have made its commit
    with _connected(repository, UPLOADING, progress) as call:

        def attempt() -> str:
            full_name = call("create", repository.id, private)
            _check_not_needed(repository, full_name, needed)
            is_private = call("is_private", full_name)
            _check_visibility(full_name, is_private, private)
            if is_private and not private:
                notes.append(f"{full_name} was private already, and stays so. Its settings on the hub can change that.")
            branch = call("open_branch", full_name, repository.branch)
            commit = plan(branch)
            notes.extend(commit.notes)
            size = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in commit.add.values())
            limit = CALL_SECONDS + size / SLOWEST_RATE
            call("commit", full_name, repository.branch, branch.head, commit, timeout=limit)
            return str(full_name)

        full_name = _retrying(attempt, UPLOADING, say)
    url = f"{terminal.without_userinfo(constants.ENDPOINT)}/{full_name}"
    return Uploaded(f"{url}/tree/{repository.branch}" if repository.branch else url, list(dict.fromkeys(notes)))


def parse_repository(name: str) -> Repository:
    """Return the parts of the name that `--push` was given."""
    try:
        return Repository.parse(name)
    except ValueError as problem:
        raise InputError(f"--push: {problem}") from None


@contextmanager
def _connected(repository: Repository, policy: RetryPolicy, progress: bool) -> Iterator[Callable[..., Any]]:
    """Yield a function that calls a method of `HubClient` in a worker. A failed request becomes a user's error."""
    cannot = f"cannot push to {repository.id}"
    if constants.HF_HUB_OFFLINE:
        raise InputError(f"{cannot}: the hub is turned off by HF_HUB_OFFLINE. Unset it")
    token = get_token()
    if not token:
        raise InputError(f"{cannot}: there is no token. {LOG_IN}")
    if not re.fullmatch(r"[!-~]+", token):  # the HTTP client would refuse it, and show it in its error
        raise InputError(f"{cannot}: the token has a character that no token has. {LOG_IN}")
    shows_progress = progress and terminal.is_terminal(sys.stderr)
    env = {} if shows_progress else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with closing(Worker(HubClient, constants.ENDPOINT, token, policy.timeout, env=env)) as worker:
        try:
            yield lambda method, *arguments, timeout=CALL_SECONDS: worker.call(
                method, *arguments, timeout=timeout
            ).result()
        except OSError as error:  # a file of the export has gone
            raise TreadleError(f"{cannot}: {error}") from None
        except WorkerLost as error:
            raise HubUnavailable(f"{cannot}: {error}") from None
        except RequestFailed as failure:
            if failure.transient:
                raise HubUnavailable(f"{cannot}: {failure.cause}") from None
            if failure.status in (401, 403):
                raise InputError(f"{cannot}: {failure.cause.rstrip('.')}. {LOG_IN}") from None
            raise TreadleError(f"{cannot}: {failure.cause.rstrip('.')}") from None


def _retrying(attempt: Callable[[], T], policy: RetryPolicy, say: Say = terminal.say) -> T:
    """Call `attempt` until it succeeds, fails for good, or the policy's attempts are spent."""
    number = 1
    while True:
        try:
            return attempt()
        except RequestFailed as failure:
            if not failure.transient:
                raise
            wait = max(failure.wait or 0, policy.first_wait * 2 ** (number - 1))
            if wait > policy.longest_wait:
                raise RequestFailed(f"{failure.cause}, and asks for a wait of {wait:,.0f} s", True) from None
            if number == policy.attempts:
                raise RequestFailed(f"{failure.cause}, in the last of {number} attempts", True) from None
            say(f"warning: {failure.cause}; trying again in {wait:.0f} s")
        sleep(wait)
        number += 1


def _check_not_needed(repository: Repository, full_name: str, needed: Sequence[str]) -> None:
    """Refuse to replace a model that the upload was made from. `full_name` has the owner, which a user may omit."""
    owner, _, name = full_name.partition("/")
    if any(map(replace(repository, owner=owner, name=name).is_model, needed)):
        raise WrongRepository(
            f"cannot push to {full_name}: that would replace a model which the run starts from or learns from. "
            f"Choose another name, or a branch such as {full_name}@tuned"
        )


def _check_visibility(full_name: str, is_private: bool | None, private: bool) -> None:
    if private and not is_private:
        raise WrongRepository(
            f"cannot push to {full_name}: it is public. Choose another name or, to publish the model, give --public "
            "or set output.hub: {name: ..., private: false}"
        )


def _check_namespace(account: dict[str, Any], owner: str, full_name: str) -> None:
    """Refuse an owner for whom the token cannot create a repository."""
    if scopes := _token_of(account).get("fineGrained"):
        writable = [scope["entity"] for scope in scopes.get("scoped", []) if "repo.write" in scope["permissions"]]
        owners = [entity.get("name", "") for entity in writable if entity.get("type") in ("user", "org")]
    else:
        organisations = [org for org in account.get("orgs", []) if org.get("roleInOrg", "write") in WRITING_ROLES]
        owners = [account["name"], *(org["name"] for org in organisations)]
    if owner.lower() not in map(str.lower, owners):
        allowed = f"only under {', '.join(owners)}" if owners else "nowhere"
        raise InputError(
            f"cannot push to {full_name}: the token sees no such repository, and may create one {allowed}. {LOG_IN}"
        )


def _token_of(account: dict[str, Any]) -> dict[str, Any]:
    """Return the hub's description of the token. One from a browser's login has none."""
    return dict(account.get("auth", {}).get("accessToken") or {})
