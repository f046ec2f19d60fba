"""The statistics of a run's rows that the planner needs."""

from treadle.planning.workload import RowStats
from treadle.recipe.settings import Recipe
from treadle.training.inputs.run_data import RunData

MEDIA_SAMPLES = 256  # how many samples are looked at for their share of media tokens


def row_stats_of(data: RunData, recipe: Recipe) -> RowStats:
    """Measure the training samples. A stream's are unknown, so each is taken to be as long as it may be."""
    longest = data.longest(recipe)
    if data.streamed:
        return RowStats(longest, longest, media=float(bool(data.kinds)), common=data.common_start)
    samples = data.train.samples
    media_share = 0.0
    if data.train.kinds:
        shares = (sum(media.length for media in sample.media) / len(sample) for sample in samples[:MEDIA_SAMPLES])
        media_share = max(shares) or 1
    mean = float(samples.lengths.mean()) + longest - data.positions
    return RowStats(longest, mean, float(samples.lengths.std()), media_share, data.common_start)
