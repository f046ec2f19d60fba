"""`treadle.verify`."""

from treadle.api.objects import Objects
from treadle.api.recipes import load_checked
from treadle.recipe.load import Overrides, RecipeLike
from treadle.runtime.api_functions import registered


def verify(recipe: RecipeLike, overrides: Overrides = ()) -> list[dict[str, str]]:
    """Check the invariants on a recipe. Each check has a `name`, a `status` (pass, fail or skipped) and a `detail`."""
    objects = Objects()
    loaded = load_checked(recipe, overrides, objects)
    from treadle.verification.checks import run_checks

    with registered(objects.functions):
        return [vars(check) for check in run_checks(loaded)]
