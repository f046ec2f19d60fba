"""An agent that finds out which room a thing is in. It talks to any OpenAI-compatible server.

Things lie in containers, and those in others, so each search tells the model what to search for next:

    python finder.py http://127.0.0.1:8000/v1 key '{"key": "the tin", "tin": "room 37"}'
"""

import asyncio
import json
import sys

from openai import AsyncOpenAI

MAX_TURNS = 5
INSTRUCTIONS = [
    {"role": "system", "content": "Search until you know the room."},
    {"role": "user", "content": "Where is the pen?"},
    {"role": "assistant", "content": "Search: pen"},
    {"role": "user", "content": "It is in the bag."},
    {"role": "assistant", "content": "Search: bag"},
    {"role": "user", "content": "It is in room 14."},
    {"role": "assistant", "content": "Answer: 14"},
]


async def find(base_url, thing, places):
    """Return the model's first reply that is no search, or None if it runs out of turns."""
    messages = [*INSTRUCTIONS, {"role": "user", "content": f"Where is the {thing}?"}]
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        for _ in range(MAX_TURNS):
            response = await client.chat.completions.create(model="finder", messages=messages, max_tokens=8)
            reply = response.choices[0].message.content or ""
            if not reply.startswith("Search:"):
                return reply
            place = places.get(reply.removeprefix("Search:").strip())
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": f"It is in {place}." if place else "Not found."})
    return None


if __name__ == "__main__":
    url, thing, places = sys.argv[1:]
    print(asyncio.run(find(url, thing, json.loads(places))))
