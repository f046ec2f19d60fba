"""The ways in which a command ends early, each with its exit status."""

import signal

MEMORY_ADVICE = (
    "Lower batch.micro_tokens or data.max_length, set train.recompute: tiled, train.weights: bf16, optimizer.bits: 8 "
    "or (on an accelerator) parallel.offload: true, use lora, or shard over more devices. `treadle plan` names "
    "changes that fit."
)


class TreadleError(Exception):
    """A failure whose message says all there is to say, so no traceback is shown."""

    status = 1


class InputError(TreadleError):
    """A bad recipe or bad data. The message names the key, or the file and row."""

    status = 2


class ModelSettingError(InputError):
    """A problem with the model that a key of the recipe solves. A command without a recipe needs other advice."""

    def __init__(self, message: str, without_recipe: str = "") -> None:
        super().__init__(message)
        self.without_recipe = without_recipe or message

    @classmethod
    def of(cls, problem: str, advice: str, without_recipe: str) -> "ModelSettingError":
        """Return the error for a problem, with the advice for a recipe and that for a command's options."""
        return cls(f"model.name: {problem} {advice}", f"{problem} {without_recipe}")


class NeedsRemoteCode(ModelSettingError):
    """A model or its tokenizer brings Python code that the user has not allowed."""


class RankError(TreadleError):
    """A failure of one rank, of which the others know nothing."""


class OutOfMemory(RankError):
    """An allocation failed, and the work could not be done again in place."""


class LeanerRestart(OutOfMemory):
    """Memory ran out, and the run folder now has leaner settings for the run's next start."""


class Stopped(BaseException):
    """A signal ended the run, or the time limit, which counts as SIGALRM. It passes through `except Exception`."""

    def __init__(self, number: int, detail: str = "") -> None:
        cause = "recovery.time_limit" if number == signal.SIGALRM else signal.Signals(number).name
        super().__init__(f"Stopped by {cause}. {detail}".strip())
        self.status = 128 + number
        self.detail = detail


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
