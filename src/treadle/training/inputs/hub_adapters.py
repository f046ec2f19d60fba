"""Finding out whether a model on the hub is an adapter, while its recipe is loaded."""

from pathlib import Path

from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runtime.file_names import ADAPTER_CONFIG


def names_hub_adapter(recipe: Recipe) -> bool:
    """Return whether any of the recipe's models may be an adapter on the hub."""
    models = [model for model in (recipe.model, recipe.objective.reference_model) if isinstance(model, ModelSettings)]
    on_hub = [model for model in models if not Path(model.name).is_absolute()]
    return any(_has_adapter_config(model.name, model.revision) for model in on_hub)


def download_adapter(name: str, revision: str | None) -> Path | None:
    """Return the downloaded folder of an adapter on the hub, or None for any other name."""
    if not _has_adapter_config(name, revision):
        return None
    from treadle import hub  # only now, as it imports transformers

    model = ModelSettings(name=name, revision=revision)
    hub.fetch(model, weights=False)  # which explains a name that cannot be read
    return None if hub.has_whole_weights(name, revision) else hub.fetch(model, weights=True)


def _has_adapter_config(name: str, revision: str | None) -> bool:
    """Ask the cache, and the hub only for a model that is new. Every rank does this, so it lists no repository."""
    from huggingface_hub import file_exists, try_to_load_from_cache

    def is_cached(file: str) -> bool:
        return isinstance(try_to_load_from_cache(name, file, revision=revision), str)

    try:
        if is_cached(ADAPTER_CONFIG):
            return True
        return not is_cached("config.json") and file_exists(name, ADAPTER_CONFIG, revision=revision)
    except Exception:  # a bad name or a silent hub is reported, with advice, when the model is read
        return False
