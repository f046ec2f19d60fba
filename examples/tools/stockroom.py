"""An environment: the model can learn what is in stock only by asking."""

import random
import re


class Stockroom:
    def reset(self, item, seed, **row):
        self.item, self.amount, self.asked = item, random.Random(seed).randrange(10, 1000), False

    def count(self, item: str) -> int:
        """Counts an item in the stockroom.

        Args:
            item: Its name.
        """
        if item != self.item:
            raise LookupError(f"there are no {item}")
        self.asked = True
        return self.amount

    def get_reward(self):
        return 0.2 * self.asked


def reported(completions, environments, **kwargs):
    """The last turn gives the true count, and no other number."""
    return [
        0.8 * (re.findall(r"\d+", turns[-1]["content"]) == [str(stockroom.amount)])
        for turns, stockroom in zip(completions, environments, strict=True)
    ]
