"""Two agents of the OpenAI Agents SDK: a desk hands questions about stock to a clerk, who has a tool to count it.

python shop.py http://127.0.0.1:8000/v1 "How many hats do we have?" '{"hats": 42}'
"""

import asyncio
import json
import sys

from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    RunConfig,
    RunContextWrapper,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or the SDK uploads every run to OpenAI


@function_tool
def count(context: RunContextWrapper[dict[str, int]], item: str) -> int:
    """Counts an item in the stockroom."""
    return context.context[item]


clerk = Agent(name="clerk", instructions="Count the item, then answer.", tools=[count])
desk = Agent(name="desk", instructions="Transfer questions about stock to the clerk.", handoffs=[clerk])


def solved(item, amount):
    """Return an earlier question with its calls and its answer, for a small model to imitate."""
    return [
        {"role": "user", "content": f"How many {item} do we have?"},
        {"type": "function_call", "call_id": f"transfer_{item}", "name": "transfer_to_clerk", "arguments": "{}"},
        {"type": "function_call_output", "call_id": f"transfer_{item}", "output": '{"assistant": "clerk"}'},
        {"type": "function_call", "call_id": f"count_{item}", "name": "count", "arguments": json.dumps({"item": item})},
        {"type": "function_call_output", "call_id": f"count_{item}", "output": str(amount)},
        {"role": "assistant", "content": f"We have {amount}."},
    ]


async def ask(base_url, question, stock):
    """Put a question to the desk, and return the SDK's `RunResult`."""
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        model = OpenAIChatCompletionsModel("shop", client)  # the SDK's default is the Responses API
        config = RunConfig(model=model, model_settings=ModelSettings(max_tokens=24))
        messages = [*solved("pins", 7), *solved("caps", 3), {"role": "user", "content": question}]
        return await Runner.run(desk, messages, context=stock, max_turns=3, run_config=config)


if __name__ == "__main__":
    url, question, stock = sys.argv[1:]
    print(asyncio.run(ask(url, question, json.loads(stock))).final_output)
