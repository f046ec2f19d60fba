"""Plays OpenEnv's starter environment, which echoes each message and pays 0.1 a character, up to 1."""

import os

from openai import AsyncOpenAI
from openenv.core import GenericEnvClient


async def play(base_url, topic, **row):
    """Return the sum of the rewards of two turns."""
    messages = [{"role": "system", "content": f"Reply with one long word about {topic}."}]
    total = 0.0
    async with (
        AsyncOpenAI(base_url=base_url, api_key="unused") as client,
        GenericEnvClient(os.environ["OPENENV_URL"]) as env,
    ):
        result = await env.reset()
        for _ in range(2):
            messages.append({"role": "user", "content": result.observation["echoed_message"]})
            response = await client.chat.completions.create(model="talker", messages=messages, max_tokens=2)
            reply = response.choices[0].message.content or ""
            messages.append({"role": "assistant", "content": reply})
            result = await env.step({"message": reply})
            total += result.reward
    return total
