"""Downloads a model from the hub, or finds it in the cache when the hub does not answer."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, list_repo_files, model_info, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

from treadle.hub.quantization import read_quantization
from treadle.hub.weight_names import WHOLE_FILES, has_weights, refuse_foreign, weight_names
from treadle.runtime import terminal
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from treadle.runtime.hub_answers import remembered

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "spk_dict.pt"]  # the last is only copied
NAMED_TEMPLATES = "additional_chat_templates"  # a sub-folder, with a Jinja file for each
LICENCES = [
    f"{spelling}*"
    for name in ("license", "licence", "notice", "copying", "use_policy")
    for spelling in (name.upper(), name.capitalize(), name)
]
CONFIGS = ("config.json", ADAPTER_CONFIG)
TIMEOUT = 30  # seconds for the hub's first answer
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class NotOnHub(Exception):
    """Neither the hub nor the cache knows the name, so it may as well be a misspelt folder."""


@dataclass(frozen=True)
class _Snapshot:
    """One revision of a model on the hub."""

    folder: Path  # in the cache. Its name is the commit, which then holds even if the branch moves
    files: list[str]  # of the repository; empty if the hub did not answer
    failure: Exception | None = None  # why it did not


def download(name: str, revision: str | None, *, weights: bool) -> Path:
    """Return the cache's folder for a model, with its small files and, if asked, its weights."""
    snapshot = _snapshot(name, revision)
    if snapshot.failure:
        if weights and not (has_weights(snapshot.folder) or (snapshot.folder / ADAPTER_WEIGHTS).is_file()):
            _snapshot.cache_clear()  # so that the next call asks the hub again
            cause = _explain(snapshot.failure, name)
            raise InputError(f"model.name: the weights of {name} have not been downloaded, and {cause}")
        return snapshot.folder

    templates = list(filter_repo_objects(snapshot.files, allow_patterns=f"{NAMED_TEMPLATES}/*.jinja"))
    with disable_progress_bars():
        _download_needed(name, snapshot, _top_level(snapshot, SMALL_FILES) + templates)
    if weights:
        _download_needed(name, snapshot, _readable_weights(name, snapshot))
        _download_licences(name, snapshot)
    return snapshot.folder


def has_whole_weights(name: str, revision: str | None) -> bool:
    """Return whether a repository holds a whole model. An adapter's may have a `config.json` too, as axolotl's do."""
    snapshot = _snapshot(name, revision)
    if snapshot.failure:
        return has_weights(snapshot.folder)
    return any(whole in snapshot.files or f"{whole}.index.json" in snapshot.files for whole in WHOLE_FILES)


def _readable_weights(name: str, snapshot: _Snapshot) -> list[str]:
    """Return the files of weights to download, in one format only. Refuse a model that could not be read from them."""
    read_quantization(snapshot.folder)
    files = weight_names(snapshot.folder, snapshot.files) + _top_level(snapshot, [ADAPTER_WEIGHTS])
    if missing := [file for file in files if file not in snapshot.files]:
        raise InputError(f"model.name: {name} lacks {missing[0]}, which its index lists")
    if not files and ADAPTER_CONFIG not in snapshot.files:
        refuse_foreign(name, snapshot.files)
        raise InputError(f"model.name: {name} has no {' or '.join(WHOLE_FILES)}, nor an index of their shards")
    return files


def _download_needed(name: str, snapshot: _Snapshot, files: list[str]) -> None:
    try:
        _download_files(name, snapshot, files)
    except Exception as error:  # the client's errors share no base
        raise InputError(f"model.name: {name} could not be downloaded: {_explain(error, name)}") from None


def _top_level(snapshot: _Snapshot, patterns: list[str]) -> list[str]:
    """Return the repository's files that match a pattern and are in no sub-folder."""
    return list(filter_repo_objects(snapshot.files, allow_patterns=patterns, ignore_patterns="*/*"))


def _download_files(name: str, snapshot: _Snapshot, files: list[str]) -> None:
    """Download the files of the snapshot's commit.

    `snapshot_download` lists the repository by commit, which some mirrors answer only for a branch. With those it
    fails on an empty cache, and returns a half-filled one as if it were whole.
    """
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda file: hf_hub_download(name, file, revision=snapshot.folder.name), files))


def _download_licences(name: str, snapshot: _Snapshot) -> None:
    """Fetch the licence and notices for exports. A mirror may withhold them, and training does not need them."""
    try:
        with disable_progress_bars():
            _download_files(name, snapshot, _top_level(snapshot, LICENCES))
    except Exception as error:
        terminal.say(f"warning: exports will lack the licence of {name}: {first_line(error)}", err=True)


@functools.cache
def _snapshot(name: str, revision: str | None) -> _Snapshot:
    """List a revision's files on the hub or, if the hub does not answer, find its folder in the cache."""
    try:
        files = _list_files(name, revision)
        config = next((file for file in files if file.endswith("config.json") and "/" not in file), None)
        if config is not None:
            # A download by the branch's name also notes its commit in the cache, for use without a network.
            with disable_progress_bars():
                return _Snapshot(Path(hf_hub_download(name, config, revision=revision)).parent, files)
    except Exception as error:
        return _cached_snapshot(name, revision, error)
    refuse_foreign(name, files)
    raise InputError(f"model.name: {name} has no config.json on the hub; name a model in transformers' format")


@remembered
def _list_files(name: str, revision: str | None) -> list[str]:
    # This fails at once without a network; the next call would try again and again.
    model_info(name, revision=revision, timeout=TIMEOUT)
    return list_repo_files(name, revision=revision)


def _cached_snapshot(name: str, revision: str | None, failure: Exception) -> _Snapshot:
    """Return the revision's folder in the cache, or raise an error that explains the hub's `failure`."""
    for config in CONFIGS:
        path = try_to_load_from_cache(name, config, revision=revision)
        if isinstance(path, str):
            return _Snapshot(Path(path).parent, [], failure)
    if isinstance(failure, RevisionNotFoundError):
        raise InputError(f"model.revision: {name} has no branch, tag or commit {revision}; correct or remove it")
    if isinstance(failure, GatedRepoError):
        raise InputError(f"model.name: {_explain(failure, name)}")
    if _is_refusal(failure):
        raise NotOnHub(_explain(failure, name))
    raise NotOnHub(f"no model of that name has been downloaded: {_explain(failure, name)}")


def _is_refusal(error: BaseException | None) -> bool:
    """Return whether the hub denied the model. It answers alike for a private one and one that does not exist."""
    return isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)


def _explain(error: Exception, name: str) -> str:
    """Return the cause of a failed request, and its remedy."""
    if constants.HF_HUB_OFFLINE:
        return "the hub is turned off by HF_HUB_OFFLINE. Unset it for one run, or give a model's folder"
    if isinstance(error, GatedRepoError):
        return f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, then {LOG_IN}"
    if _is_refusal(error) or _is_refusal(error.__cause__):
        return f"the hub has no such model that you may read. Check the name; if it is private or gated, {LOG_IN}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Make room there, or set HF_HOME to another folder"
    reason = first_line(error.__cause__ or error)
    return f"the hub cannot be reached ({reason}). Run again with a network, or give a model's folder"
