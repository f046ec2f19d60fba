"""`treadle schema`."""


def schema() -> None:
    """Print a JSON Schema of recipes, with which an editor completes and checks their keys."""
    import json

    from treadle.recipe.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
