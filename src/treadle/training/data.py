"""A recipe's rows, read as its objective needs them."""

from treadle.data.encode import Encoder
from treadle.data.prepare import Prepared, prepare
from treadle.recipe.rl import GrpoSettings
from treadle.recipe.settings import Recipe
from treadle.rl.tools import Toolbox


def read_data(recipe: Recipe) -> tuple[Encoder, Prepared, Prepared | None]:
    """The tokenizer, the training rows and the held-out ones."""
    data, settings = recipe.data, recipe.objective
    asking = Toolbox.load(settings).asking if isinstance(settings, GrpoSettings) else None
    encoder = Encoder.load(recipe.model, data)
    train = prepare(data.train, data, encoder, "data.train", asking)
    return encoder, train, prepare(data.eval, data, encoder, "data.eval", asking) if data.eval else None
