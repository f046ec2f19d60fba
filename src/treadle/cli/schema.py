"""`treadle schema`."""

from treadle.runtime import terminal


def schema() -> None:
    """Print a JSON Schema of recipes, with which an editor completes and checks their keys."""
    import json

    from treadle.recipe.schema import json_schema

    terminal.output(json.dumps(json_schema(), indent=2))
