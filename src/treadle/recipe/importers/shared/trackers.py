"""Where else the metrics go."""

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


def translate(ledger: KeyTracker) -> None:
    """Before the tool's own keys, whose tables drop the rest of these trackers' options."""
    named = ledger.take("report_to", "output.trackers", lambda value: commas(value) if value else None, [])
    if ledger.tool == "axolotl":  # there, to name a project is to switch its tracker on
        named += [name for name, key in PROJECTS.items() if ledger.has(key)]
    on = [name for name, key in SWITCHES.items() if ledger.take(key, "output.trackers", flag, name in named)]
    if "wandb" in on and str(ledger.given.get("wandb_mode", "online")).lower() not in ("online", "shared"):
        on.remove("wandb")  # nothing is to leave the machine
    if "wandb" in on:
        ledger.copy("wandb_entity", "output.entity", text)
    if on:
        ledger.settings["output.trackers"] = on
    if set(named) - set(on):
        ledger.drop("report_to", f"only {' and '.join(on)} can be imported" if on else LOGGING)
    if project := next((key for name, key in PROJECTS.items() if name in on and ledger.has(key)), None):
        ledger.copy(project, "output.project", text)
