"""The real `openai` client gets from a served model what stock transformers computes."""

import asyncio
import base64
import json
import shutil

import openai
import pytest
import torch
from transformers import AutoTokenizer

import load_trial
import plain
import plain_media
import served
import tiny
import tiny_media
import treadle
from served import HELLO, said

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'
WITH_TOOLS = (
    "{{ mood }}{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENIZER = tiny.tokenizer(chat_template=WITH_TOOLS)


def prompt_of(messages, **options):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def greedy(model, prompt, count, **inputs):
    inputs = inputs or {"input_ids": torch.tensor([prompt])}
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=2, pad_token_id=2)
    return output[0, len(prompt) :].tolist()


def text_of(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model that has learned to call the tool when it is offered. To all else it answers with noise."""
    model = tiny.build("llama", num_hidden_layers=2)
    prompt = prompt_of(HELLO, tools=TOOLS)
    answer = [*TOKENIZER.encode(CALL), 2]
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(60):
        model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tiny.save(model, tmp_path_factory.mktemp("caller"))
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def stock(folder):
    return plain.load(folder).eval()


@pytest.fixture(scope="module")
def client(folder):
    with served.hosting(folder) as server:
        yield served.client_of(server.url)


@pytest.mark.parametrize("stream", [False, True])
def test_text_and_a_tool_call(stream, client, stock):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fibre."}]
    expected = text_of(greedy(stock, prompt_of(messages, mood="Calm."), 30))
    messages[0]["role"] = "developer"
    variables = {"chat_template_kwargs": {"mood": "Calm."}}
    assert said(client, stream, messages=messages, temperature=0, max_tokens=30, extra_body=variables)[1] == expected

    assert text_of(greedy(stock, prompt_of(HELLO, tools=TOOLS), 99)) == CALL
    assert said(client, stream, tools=TOOLS, temperature=0) == ("", "", [("add", {"a": 2})], "tool_calls")


@pytest.mark.parametrize(("family", "kind"), [("qwen2_5_vl", "image"), ("qwen2_5_omni", "audio")])
def test_an_image_and_a_sound(family, kind, tiny_model, media):
    folder = tiny_model(family)
    stock = plain.load(folder).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    answers = set()
    with served.hosting(folder) as server:
        for name in list(tiny_media.PICTURES if kind == "image" else tiny_media.SOUNDS)[:2]:
            row = {"messages": [{"role": "user", "content": f"What is <{kind}> here?"}], f"{kind}s": [name]}
            row["messages"].append({"role": "assistant", "content": ""})
            inputs = plain_media.encoded(folder, row)
            shape = inputs.pop("labels").shape
            # The empty answer's stop token and line break are cut off, which leaves the prompt.
            inputs = {key: value[:, :-2] if value.shape == shape else value for key, value in inputs.items()}
            tokens = greedy(stock, inputs["input_ids"][0], 12, **inputs)
            data = base64.b64encode((media / name).read_bytes()).decode()
            part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
            if kind == "audio":
                part = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
            content = [{"type": "text", "text": "What is "}, part, {"type": "text", "text": " here?"}]
            settings = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 12}
            for stream in (False, True):
                found = said(served.client_of(server.url), stream, **settings)[1]
                assert found == tokenizer.decode(tokens, skip_special_tokens=True)
            answers.add(found)
        broken = {"type": "input_audio", "input_audio": {"data": data[:8]}}
        if kind == "image":
            broken = {"type": "image_url", "image_url": f"data:;base64,{data[: len(data) // 8 * 4]}"}
        with pytest.raises(openai.BadRequestError, match="messages: media item 2 is not a readable"):
            said(served.client_of(server.url), False, messages=[{"role": "user", "content": [part, broken]}])
    assert len(answers) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_of_a_chat(stream, client, stock):
    prompt = prompt_of(HELLO)
    tokens = greedy(stock, prompt, 8)
    expected = stock(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).topk(3).values
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = client.chat.completions.create(
        model="any", messages=HELLO, temperature=0, max_tokens=8, logprobs=True, top_logprobs=3, **options
    )
    chunks = list(reply)[1:] if stream else [reply]  # the first has only the role
    choices = [choice for chunk in chunks for choice in chunk.choices]
    scored = [entry for choice in choices for entry in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor([[top.logprob for top in one.top_logprobs] for one in scored]), expected)
    torch.testing.assert_close(torch.tensor([one.logprob for one in scored]), expected[:, 0])
    assert b"".join(bytes(one.bytes) for one in scored).decode(errors="replace") == TOKENIZER.decode(tokens)
    usage = chunks[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(tokens))
    again = client.chat.completions.create(model="any", messages=HELLO, max_tokens=1).usage
    assert 0 < again.prompt_tokens_details.cached_tokens <= len(prompt)


@pytest.mark.parametrize(("count", "stream"), [(0, False), (0, True), (3, False), (3, True)])
def test_echo_scores_the_prompt(count, stream, client, stock):
    prompts = ["Wool é", "x"]
    reply = client.completions.create(
        model="any", prompt=prompts, temperature=0, max_tokens=count, echo=True, logprobs=1, stream=stream
    )
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    for index, text in enumerate(prompts):
        own = [choice for choice in choices if choice.index == index]
        scores = {key: [x for one in own for x in getattr(one.logprobs, key)] for key in own[0].logprobs.model_dump()}
        prompt = TOKENIZER.encode(text)
        tokens = prompt + (greedy(stock, prompt, count) if count else [])
        log_probs = stock(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        assert "".join(one.text for one in own) == text_of(tokens)
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        assert scores["token_logprobs"][1:] == pytest.approx(
            log_probs[range(len(tokens) - 1), tokens[1:]].tolist(), abs=1e-5
        )
        best = [max(top.values()) for top in scores["top_logprobs"][1:]]
        assert best == pytest.approx(log_probs.max(-1).values.tolist(), abs=1e-5)
        assert own[-1].finish_reason == "length"
        if index == 0:
            assert scores["tokens"][:7] == [*"Wool ", r"bytes:\xc3", r"bytes:\xa9"]
            assert scores["text_offset"][:8] == [0, 1, 2, 3, 4, 5, 5, 6][: len(tokens)]


def test_settings_reach_the_sampler(client, stock):
    def texts(**settings):
        reply = client.completions.create(**{"model": "any", "prompt": [40, 41], "max_tokens": 12} | settings)
        return [choice.text for choice in reply.choices]

    assert texts(n=3, seed=1) == texts(n=3, seed=1) != texts(n=3, seed=9)
    assert len(set(texts(n=3, temperature=2) + texts(n=3, temperature=2))) == 6
    whole = text_of(greedy(stock, [40, 41], 12))
    assert texts(top_p=0) == texts(extra_body={"top_k": 1}) == [whole]
    assert texts(prompt=[[40, 41], [40, 41]], temperature=0, stop=whole[5:7]) == [whole.partition(whole[5:7])[0]] * 2
    (letter,) = TOKENIZER.encode("z")
    assert texts(logit_bias={str(letter): 100}) == ["z" * 12]
    assert texts(logit_bias={"2": 100}) == [""]
    assert texts(temperature=0, max_tokens=99, frequency_penalty=2) != texts(temperature=0, max_tokens=99)
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_many_clients_of_which_a_quarter_leave(tiny_model):
    folder = tiny_model(num_hidden_layers=1)
    cases = load_trial.stock_cases(folder, count=6, max_tokens=24)
    with served.hosting(folder, slots=4) as server:
        outcome = asyncio.run(load_trial.run_clients(server.url, cases, clients=16, more=lambda done: done < 3))
        served.wait_until(lambda: not load_trial.left_behind(server.url))
    assert (outcome.right, outcome.left, outcome.wrong, outcome.lost) == (36, 12, [], [])


def test_a_diffusion_model_answers_as_in_generate(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(num_hidden_layers=1), tmp_path / "model")
    (folder / "diffusion.json").write_text(json.dumps({"block_size": 4, "shift": False, "mask_token": "<|endoftext|>"}))
    expected = treadle.generate(folder, HELLO[0]["content"], max_tokens=14, precision="fp32")
    with served.hosting(folder) as server:
        client = served.client_of(server.url)
        assert [said(client, stream, temperature=0, max_tokens=14)[1] for stream in (False, True)] == [expected] * 2
        with pytest.raises(openai.BadRequestError, match="logprobs: it is not supported for a diffusion model"):
            said(client, False, logprobs=True)


def test_a_context_that_the_cache_shortens_names_the_option(tiny_model):
    with served.hosting(tiny_model(max_position_embeddings=8192), cache_mb=1) as server:
        client = served.client_of(server.url)
        with pytest.raises(openai.BadRequestError, match=r"Shorten the prompt, or raise --cache-mb"):
            client.completions.create(model="any", prompt=[5] * 8000)
        with pytest.raises(openai.BadRequestError, match=r"did you mean temperature"):
            client.completions.create(model="any", prompt="Hi", extra_body={"temprature": 0})
