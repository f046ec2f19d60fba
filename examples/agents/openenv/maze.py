"""Plays OpenEnv's maze: the model names a move, and the environment gives the new position and the move's reward."""

import os
import re

from openai import AsyncOpenAI
from openenv.core import GenericEnvClient

MOVES = ["up", "down", "left", "right"]  # in the order of the maze's action numbers
MAX_MOVES = 4
INSTRUCTIONS = [
    {"role": "system", "content": "Walk to the exit at [7, 7]. Reply with one move."},
    {"role": "user", "content": "You are at [2, 0]. Moves: down, left, right"},
    {"role": "assistant", "content": "down"},
    {"role": "user", "content": "You are at [2, 1]. Moves: up, down"},
    {"role": "assistant", "content": "down"},
]


def describe(observation):
    moves = ", ".join(MOVES[action] for action in sorted(observation["legal_actions"]))
    return f"You are at {observation['current_position']}. Moves: {moves}"


async def play(base_url, start, **row):
    """Return the sum of the maze's rewards, less 1 for each reply that names no move."""
    messages = list(INSTRUCTIONS)
    total = 0.0
    async with (
        AsyncOpenAI(base_url=base_url, api_key="unused") as client,
        GenericEnvClient(os.environ["OPENENV_URL"]) as env,
    ):
        result = await env.reset(start_cell=start)
        for _ in range(MAX_MOVES):
            messages.append({"role": "user", "content": describe(result.observation)})
            response = await client.chat.completions.create(model="walker", messages=messages, max_tokens=3)
            reply = response.choices[0].message.content or ""
            messages.append({"role": "assistant", "content": reply})
            move = re.search("|".join(MOVES), reply.lower())
            if move is None:
                total -= 1
                continue
            result = await env.step({"action": MOVES.index(move[0])})
            total += result.reward
            if result.done:
                break
    return total
