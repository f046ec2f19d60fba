"""Scores one episode of the agents in shop.py."""

import re

from agents import MaxTurnsExceeded, ModelBehaviorError
from shop import ask, clerk


async def play(base_url, item, amount, **row):
    """Return 0.2 if the clerk answers, and 0.8 more if the answer's only number is the true count."""
    try:
        result = await ask(base_url, f"How many {item} do we have?", {item: amount})
    except (MaxTurnsExceeded, ModelBehaviorError):
        return 0.0  # The model's own mistakes. An exception would leave them unscored, and so unpunished.
    handed_off = result.last_agent is clerk
    correct = re.findall(r"\d+", result.final_output) == [str(amount)]
    return 0.2 * handed_off + 0.8 * correct
