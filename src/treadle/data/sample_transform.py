"""What an objective does to samples between the token cache and the packer."""

from typing import Protocol

from treadle.data.sample import Sample


class SampleTransform(Protocol):
    """An objective's change to each sample, in two parts: one that is fixed, and one that varies with the epoch."""

    def prepare(self, sample: Sample) -> Sample:
        """Return the sample as `treadle preview` shows it and a token budget counts it."""

    def vary(self, sample: Sample, epoch: int | None, index: int) -> list[Sample]:
        """Return the samples that a prepared one is trained as. Held-out rows have no epoch.

        They must follow from the arguments and the recipe alone, so that a resumed run gets the same ones.
        """

    def longest(self, length: int) -> int:
        """Return the most tokens that `vary` makes of a sample of this length. It adds no new positions."""

    def noisy_tokens(self, sample: Sample, index: int) -> list[int] | None:
        """Return a prepared sample's tokens as the first epoch corrupts them, or None if it leaves them as they are."""
