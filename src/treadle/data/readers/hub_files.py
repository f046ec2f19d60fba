"""The files of a data set on the hub, or in the hub's cache when the hub cannot be reached."""

import glob
import hashlib
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from treadle.data.readers.splits import choose_split
from treadle.recipe.sections.data import SUFFIXES, DataFile
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import require
from treadle.runtime.hub_answers import remembered
from treadle.runtime.machine import cache_folder

ROW_BUILDERS = ("json", "csv", "text", "parquet", "arrow")
SHARD_NUMBER = re.compile(r"(.*)-\d{5}-of-(\d{5})")


@dataclass(frozen=True)
class HubFile:
    """One file of a data set on the hub, at a fixed commit."""

    repo: str
    commit: str
    name: str

    @property
    def address(self) -> str:
        return f"hf://datasets/{self.repo}@{self.commit}/{self.name}"

    def cached(self) -> Path:
        """Return the file's path in the hub's cache, whether or not it has been downloaded."""
        return _repo_cache(self.repo) / "snapshots" / self.commit / self.name


Listing = dict[str, list[HubFile]]  # by split


def hub_files(file: DataFile, key: str, download: bool) -> dict[str, str]:
    """Map the path of each file of a split to its name on the hub. Without `download` a path is an hf:// address."""
    require("datasets", f"{key}: {file.path}, as a hub name,")
    try:
        listing = _list_on_hub(file, key)
        files = listing[choose_split(file, key, list(listing))]
        _save_listing(file, listing)
        paths = _download(files) if download else [hub_file.address for hub_file in files]
    except InputError:
        raise
    except Exception as error:  # two libraries and the network
        files = _from_cache(file, key, error)
        paths = [str(hub_file.cached()) for hub_file in files]
    return {path: f"{hub_file.repo}/{hub_file.name}" for path, hub_file in zip(paths, files, strict=True)}


def hub_file_system(address: str) -> Any:
    """Return the hub's file system with the listing of an hf:// address's folder, which it needs to read the file."""
    from huggingface_hub import HfFileSystem

    folder = address.removeprefix("hf://").rpartition("/")[0]
    file_system = HfFileSystem()
    file_system.dircache[folder] = _list_folder(folder)
    return file_system


@remembered
def _list_folder(folder: str) -> list[Any]:
    from huggingface_hub import HfFileSystem

    return HfFileSystem().ls(folder)


def _download(files: list[HubFile]) -> list[str]:
    """Download the files into the hub's cache, and return their paths. A file that is there costs no request.

    `snapshot_download` would match each name, as a pattern, against every file of the repository.
    """
    from huggingface_hub import hf_hub_download

    def download(file: HubFile) -> str:
        return str(hf_hub_download(file.repo, file.name, repo_type="dataset", revision=file.commit))

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(download, files))


@remembered
def _list_on_hub(file: DataFile, key: str) -> Listing:
    """List each split's files. `datasets` only names them: its reader passes JSON through Arrow, which changes rows."""
    from huggingface_hub import HfFileSystem, dataset_info
    from huggingface_hub.errors import HfHubHTTPError

    try:
        dataset_info(file.path, revision=file.revision)  # fails at once without a network, where `datasets` retries
    except HfHubHTTPError:
        pass  # `datasets` explains it
    except Exception as error:
        raise ConnectionError(first_line(error)) from error
    from datasets import load_dataset_builder

    builder = load_dataset_builder(file.path, file.subset, revision=file.revision, data_files=list(file.files) or None)
    if not builder.config.data_files:  # `datasets` has fallen back on its own Arrow copy
        raise ConnectionError("it did not list the data set's files")
    if builder.name not in ROW_BUILDERS:
        raise InputError(f"{key}: {file.path} is a {builder.name} data set, and not one of rows in files")
    resolve: Any = HfFileSystem().resolve_path
    return {
        str(split): [
            HubFile(resolved.repo_id, resolved.revision, resolved.path_in_repo) for resolved in map(resolve, addresses)
        ]
        for split, addresses in builder.config.data_files.items()
    }


def _from_cache(file: DataFile, key: str, error: Exception) -> list[HubFile]:
    """Return the split's files if all of them have been downloaded, and else explain why the hub gave none."""
    saved = _saved_listing(file)
    listing = saved or _list_in_cache(file)
    files = []
    reason = "it has not been downloaded"
    try:
        files = listing[choose_split(file, key, list(listing))]
    except InputError:
        if saved:  # these are all the splits that it has
            raise
        if listing:
            reason = f"only these of its splits have been downloaded: {', '.join(listing)}"
    if missing := [hub_file.name for hub_file in files if not hub_file.cached().is_file()]:
        reason = f"{missing[0]} has not been downloaded"
    elif not (saved or file.files or _has_all_shards(files)):
        reason = "some of its shards have not been downloaded"
    elif files:
        return files
    if isinstance(error, ConnectionError):
        raise InputError(
            f"{key}: {file.path} is no file, the hub cannot be reached ({first_line(error)}), and {reason}. "
            "Run `treadle preview` once with a network, and without HF_HUB_OFFLINE or data.stream, to download it."
        ) from None
    advice = ""
    if re.search("gated|cannot be accessed", str(error)):
        advice = " For a gated or private data set, ask for access on its page, then run `hf auth login`."
    raise InputError(
        f"{key}: {file.path} is no file, and the hub did not give it: {first_line(error)}{advice}"
    ) from None


def _listing_path(file: DataFile) -> Path:
    """Return where the hub's last answer about these files is kept."""
    request = hashlib.sha256(json.dumps([file.subset, file.revision, file.files]).encode()).hexdigest()[:16]
    return cache_folder() / "hub" / file.path / f"{'some' if file.files else 'all'}-{request}.json"


def _save_listing(file: DataFile, listing: Listing) -> None:
    with suppress(OSError):
        _listing_path(file).parent.mkdir(parents=True, exist_ok=True)
        _listing_path(file).write_text(json.dumps(listing, default=asdict))


def _saved_listing(file: DataFile) -> Listing:
    try:
        saved = json.loads(_listing_path(file).read_bytes())
    except (OSError, ValueError):
        return {}
    return {split: [HubFile(**fields) for fields in files] for split, files in saved.items()}


def _repo_cache(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}")


def _list_in_cache(file: DataFile) -> Listing:
    """List what another program has downloaded, such as `load_dataset` or `hf download`."""
    if not (snapshot := _snapshot(file)):
        return {}
    if not file.files and any(_listing_path(file).parent.glob("some-*")):  # they would pass for the whole set
        return {}
    try:
        folder, patterns = _patterns(snapshot, file)
    except (OSError, ValueError, KeyError):
        return {}
    listing = {}
    for split, split_patterns in patterns.items():
        names = [Path(folder, name) for pattern in split_patterns for name in _matching(snapshot / folder, pattern)]
        data = [name for name in dict.fromkeys(names) if name.suffix in SUFFIXES and "dataset_info" not in name.name]
        if data:
            listing[str(split)] = [HubFile(file.path, snapshot.name, name.as_posix()) for name in data]
    return listing


def _matching(folder: Path, pattern: str) -> list[str]:
    """Expand a pattern. A plain name stays even if it is absent, so that its absence is noticed."""
    if not glob.has_magic(pattern):
        return [pattern]
    return sorted(glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207


def _snapshot(file: DataFile) -> Path | None:
    """Return the cache's folder for the data set's revision, or None if it is absent or ambiguous."""
    repo = _repo_cache(file.path)
    reference = repo / "refs" / (file.revision or "main")
    if reference.is_file():
        return repo / "snapshots" / reference.read_text().strip()
    # A download by commit leaves no reference.
    snapshots = [path for path in repo.glob("snapshots/*") if path.name.startswith(file.revision or "")]
    return snapshots[0] if len(snapshots) == 1 else None


def _patterns(snapshot: Path, file: DataFile) -> tuple[str, dict[str, list[str]]]:
    """Return the subset's folder and the patterns of its splits, from the data set's card or else from the names."""
    from datasets.data_files import get_data_patterns, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    card = snapshot / "README.md"
    configs = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data if card.is_file() else {})
    config = configs[file.subset or configs.get_default_config_name()] if configs else {}
    if not configs and file.subset not in (None, "default"):
        raise KeyError(file.subset)
    folder = config.get("data_dir") or ""
    given = list(file.files) or config.get("data_files")
    return folder, sanitize_patterns(given) if given else get_data_patterns(str(snapshot / folder))


def _has_all_shards(files: list[HubFile]) -> bool:
    """Return whether no shard is missing, going by names such as `train-00000-of-00004`."""
    shards = [SHARD_NUMBER.match(hub_file.name) for hub_file in files]
    counts = Counter(shard.groups() for shard in shards if shard)
    return all(count >= int(total) for (_, total), count in counts.items())
