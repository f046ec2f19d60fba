"""What `output.hub` adds to a run: a check of access before it, uploads of its saves, and the upload of its result.

Rank 0 does all of it.
"""

import shutil
from concurrent.futures import Future
from pathlib import Path

from treadle.hub.upload import HubUnavailable, check_access
from treadle.recipe.sections.output import HubSettings
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.runs.best import result_of
from treadle.runs.checkpoint.files import saved_steps
from treadle.runs.export.needed_models import needed_by_recipe
from treadle.runs.export.push import push_export
from treadle.runs.export.writer import export_run
from treadle.runs.folder import RunFolder
from treadle.runtime.errors import TreadleError, first_line
from treadle.runtime.workers.worker import Worker

WITHOUT_HUB = "To train without uploading, add output.hub=null."


def check_hub(hub: HubSettings, recipe: Recipe, display: Display) -> None:
    """Refuse a repository that the result could not be uploaded to. An outage does not keep a run from resuming."""
    try:
        check_access(hub.name, hub.private, needed_by_recipe(recipe))
    except TreadleError as error:
        if not (isinstance(error, HubUnavailable) and saved_steps(RunFolder.of(recipe).checkpoints)):
            raise type(error)(f"output.hub: {error}.\n{WITHOUT_HUB}") from None
        display.warn(f"output.hub: {error}. The run goes on, and will try again.")
    display.say(f"The result goes to {hub.name} on the hub, {'privately' if hub.private else 'which may be public'}.")


def push_result(hub: HubSettings, folder: RunFolder, display: Display) -> None:
    """Upload the run's `model/`."""
    display.say(f"Uploading it to {hub.name}.")
    try:
        url = push_export(folder.model, hub.name, hub.private, say=display.tell, progress=display.speaks)
    except TreadleError as error:
        # Never an InputError, whose exit status would say that nothing was trained.
        raise TreadleError(f"output.hub: the run is finished, but {error}") from None
    display.say(f"Pushed to {url}")


class SavePusher:
    """Uploads the run's result so far after each save, in a worker, so that no step waits for the export or the hub."""

    def __init__(self, hub: HubSettings, folder: RunFolder, display: Display) -> None:
        self._hub = hub
        self._folder = folder
        self._display = display
        self._scratch = folder.upload_scratch
        self._worker: Worker | None = None

    def push(self) -> None:
        """Start an upload, which follows any that is under way."""
        if self._worker is None or self._worker.failure:
            env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            self._worker = Worker(_ExportAndPush, self._hub, self._folder, self._scratch, env=env)
        self._worker.call("push_latest").add_done_callback(self._report)

    def close(self) -> None:
        """Abandon any upload that is under way. The hub keeps the last whole one."""
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _report(self, upload: Future[list[str]]) -> None:
        error = upload.exception()
        if error is None:
            self._display.tell("\n".join(upload.result()))
        elif self._worker:
            self._display.warn(f"output.hub: a save was not uploaded, and training goes on: {first_line(error)}")


class _ExportAndPush:
    """The worker of `SavePusher`."""

    def __init__(self, hub: HubSettings, folder: RunFolder, scratch: Path) -> None:
        self._hub = hub
        self._folder = folder
        self._scratch = scratch
        self._tried: int | None = None  # the step of the last upload
        self._said: list[str] = []

    def push_latest(self) -> list[str]:
        """Upload the run's result, and return what is new to tell. Saves that came during an upload share the next."""
        result = result_of(self._folder)
        if result is None or result.step == self._tried:
            return []
        self._tried = result.step
        notes: list[str] = []
        shutil.rmtree(self._scratch, ignore_errors=True)
        try:
            # The files are staged beside `out`, so it lies inside the folder that is removed.
            exported = export_run(self._folder.path, self._scratch / "model", step=None, merge=False, dtype=None)
            url = push_export(
                exported.path,
                self._hub.name,
                self._hub.private,
                given=self._folder.path,
                say=notes.append,
                progress=False,
            )
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        assert exported.step
        self._tried = exported.step.step
        news = [note for note in notes if note not in self._said]
        self._said += news
        return [*news, f"Pushed step {self._tried} to {url}"]
