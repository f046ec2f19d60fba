"""Scores one episode of the agent in finder.py."""

from finder import find


async def play(base_url, thing, containers, room, **row):
    """Return 1 if the agent answers with the right room and nothing else."""
    locations = [*(f"the {container}" for container in containers), f"room {room}"]
    places = dict(zip([thing, *containers], locations, strict=True))
    return float(await find(base_url, thing, places) == f"Answer: {room}")
