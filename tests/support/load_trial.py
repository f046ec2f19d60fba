"""Many clients at once, of which a quarter leave early. The others' answers are compared with stock transformers'."""

import asyncio
import contextlib
import json
import random
from dataclasses import dataclass, field

import httpx2
import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOPICS = ("wool", "rivers", "bread", "the moon", "chess", "bees", "trains", "salt")
# Two tokens this close may swap with the order of a sum. A case ends before such a place, so that it has one answer.
TIE = 1e-3


@dataclass(frozen=True)
class Case:
    messages: list
    max_tokens: int
    answer: str


@dataclass
class Outcome:
    right: int = 0
    left: int = 0
    wrong: list = field(default_factory=list)
    lost: list = field(default_factory=list)


def stock_cases(model_name, count, max_tokens):
    """Return chats of several lengths, half of them with one system message, and their greedy answers in fp32."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    cases = []
    for number in range(count):
        question = (
            "Here is a line to pass over. " * (number % 5) + f"Tell me {number + 2} things about {TOPICS[number % 8]}."
        )
        messages = [{"role": "system", "content": "You are a patient teacher."}] * (number % 2)
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        options = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id, "do_sample": False}
        output = model.generate(
            **inputs, **options, max_new_tokens=max_tokens, output_logits=True, return_dict_in_generate=True
        )
        best, second = torch.cat(output.logits).topk(2).values.T
        length = next((place for place, gap in enumerate(best - second) if gap < TIE), len(best))
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :][:length]
        if length:
            cases.append(Case(messages, length, tokenizer.decode(tokens, skip_special_tokens=True)))
    return cases


async def run_clients(url, cases, clients, more):
    """Run the clients. Each goes on while `more` of its number of requests so far is true."""
    outcome = Outcome()
    http = httpx2.AsyncClient(trust_env=False, timeout=600, limits=httpx2.Limits(max_connections=None))

    async def run(number):
        rng = random.Random(number)
        done = 0
        while more(done):
            case = rng.choice(cases)
            stream = rng.random() < 0.5
            done += 1
            if number % 4 == 0:
                await _leave_early(url, case, stream, rng)
                outcome.left += 1
                continue
            try:
                answer = await _ask(client, case, stream)
            except (openai.APIError, httpx2.HTTPError, EOFError) as error:
                outcome.lost.append(repr(error))
                continue
            if answer == case.answer:
                outcome.right += 1
            else:
                outcome.wrong.append((answer, case.answer))

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http) as client:
        await asyncio.gather(*map(run, range(clients)))
    return outcome


def left_behind(url):
    """Return those of the server's counts that are not 0, as all should be once its clients have gone."""
    load = httpx2.get(f"{url}/health", trust_env=False).json()
    return {key: load[key] for key in ("requests", "running", "waiting", "used_bytes") if load[key]}


async def _ask(client, case, stream):
    reply = await client.chat.completions.create(
        model="any", messages=case.messages, max_tokens=case.max_tokens, temperature=0, stream=stream
    )
    if not stream:
        return reply.choices[0].message.content
    choices = [chunk.choices[0] async for chunk in reply]
    if not choices or not choices[-1].finish_reason:
        raise EOFError("the stream ended without a finish reason")
    return "".join(choice.delta.content or "" for choice in choices)


async def _leave_early(url, case, stream, rng):
    """Ask for an answer that fills the context, and hang up: at once, or after its first words, or after a while.

    A server that went on with these would soon have no slot left for the other clients.
    """
    body = json.dumps({"messages": case.messages, "stream": stream, "ignore_eos": True}).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    with contextlib.closing(writer):
        if stream and rng.random() < 0.7:
            await reader.readuntil(b"data: ")
        await asyncio.sleep(rng.random() ** 2 * case.max_tokens / 50)
