"""What a command asks of the ranks."""

from treadle.recipe.sections.values import Section
from treadle.recipe.settings import Recipe


class Job(Section):
    """A recipe, and what to do with it. It reaches the ranks as JSON."""

    recipe: Recipe
    evaluating: bool = False  # and not training
    step: int | None = None  # the checkpoint to evaluate
    quiet: bool = False
    callbacks: tuple[str, ...] = ()  # the names under which the calling process lends them
    deadline: float | None = None  # of the time limit, in seconds since the epoch
    overwrite: str | None = None  # set by --overwrite: a token for this command, the same after a restart
