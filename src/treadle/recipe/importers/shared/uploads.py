"""Imports the keys that upload a model to the hub. A token is never copied."""

from pathlib import PurePath

from treadle.recipe.importers.key_tracker import KeyTracker
from treadle.recipe.importers.value_types import flag, one_of, text
from treadle.recipe.sections.repository import check_repository

NAME = "output.hub.name"
STRATEGIES = one_of("end", "every_save", "checkpoint", "all_checkpoints")
TOKENS = "hub_token *_hub_token"
KEYS = "push_to_hub hub_model_id export_hub_model_id hub_revision hub_private_repo hub_strategy hub_always_push"


def translate_uploads(tracker: KeyTracker) -> None:
    """Set `output.hub`. Call it after `output.dir`, which gives the repository its default name."""
    tracker.mark_remaining("dropped", {"no token is copied; log in with `hf auth login`, or set HF_TOKEN": TOKENS})
    implied = tracker.tool == "axolotl" and tracker.has("hub_model_id")  # there, to name one is to switch it on
    pushes = tracker.take("push_to_hub", NAME, flag, implied or None)
    name = _repository(tracker, pushes)
    if name is None:
        tracker.drop(KEYS, "the recipe asks for no upload")
        return
    branch = tracker.take("hub_revision", NAME, text)
    try:
        tracker.settings[NAME] = check_repository(name if branch in (None, "main") else f"{name}@{branch}")
    except ValueError:  # often a placeholder, such as <your name>/model
        tracker.drop(KEYS, "the repository's name is not valid, so nothing is uploaded; set output.hub")
        return

    tracker.copy("hub_private_repo", "output.hub.private", flag)
    if not tracker.has("hub_private_repo") and tracker.tool != "axolotl":
        tracker.approximate("hub_private_repo", "the repository is private; to publish, set output.hub.private=false")
    default = "every_save" if pushes else "end"
    strategy = tracker.take("hub_strategy", "output.hub.every_save", STRATEGIES, default)
    tracker.settings["output.hub.every_save"] = strategy != "end"
    if strategy in ("checkpoint", "all_checkpoints"):
        tracker.approximate("hub_strategy", "each save's model is uploaded, but no checkpoint to resume from")
    tracker.mark_remaining("dropped", {"the latest save is uploaded once the upload before it ends": "hub_always_push"})


def _repository(tracker: KeyTracker, pushes: bool | None) -> str | None:
    """Return the name of the repository that the recipe uploads to, if any. `pushes` is None where it does not say."""
    if pushes:
        tracker.drop("export_hub_model_id", "push_to_hub names the repository")
        return str(tracker.take("hub_model_id", NAME, text, PurePath(tracker.settings.get("output.dir", "")).name))
    if pushes is None and (name := tracker.take("export_hub_model_id", NAME, text)):
        tracker.drop("hub_model_id", "push_to_hub is not set")
        tracker.approximate("export_hub_model_id", "the result is uploaded when training ends, and is not merged")
        return str(name)
    return None
