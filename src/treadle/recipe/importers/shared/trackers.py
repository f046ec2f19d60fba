"""Imports the choice of experiment trackers, such as TensorBoard and W&B."""

from treadle.recipe.importers.key_tracker import LOGGING, KeyTracker
from treadle.recipe.importers.value_types import commas, flag, text

SWITCHES = {
    "tensorboard": "use_tensorboard",
    "wandb": "use_wandb train.use_wandb train.wandb.enable",
    "trackio": "use_trackio",
}
PROJECTS = {
    "wandb": "wandb_project train.wandb_project train.wandb.project",
    "trackio": "trackio_project_name",
}


def translate_report_to(tracker: KeyTracker) -> None:
    """Set `output.trackers`. Call it before the tool's own tables, which drop these trackers' other options."""
    named = tracker.take("report_to", "output.trackers", lambda value: commas(value) if value else None, [])
    if tracker.tool == "axolotl":  # there, to name a project is to switch its tracker on
        named += [name for name, key in PROJECTS.items() if tracker.has(key)]
    enabled = [name for name, key in SWITCHES.items() if tracker.take(key, "output.trackers", flag, name in named)]
    if "wandb" in enabled and str(tracker.given.get("wandb_mode", "online")).lower() not in ("online", "shared"):
        enabled.remove("wandb")  # nothing is to leave the machine
    if "wandb" in enabled:
        tracker.copy("wandb_entity", "output.entity", text)
    if enabled:
        tracker.settings["output.trackers"] = enabled
    if set(named) - set(enabled):
        tracker.drop("report_to", f"only {' and '.join(enabled)} can be imported" if enabled else LOGGING)
    projects = [key for name, key in PROJECTS.items() if name in enabled and tracker.has(key)]
    if projects:
        tracker.copy(projects[0], "output.project", text)
