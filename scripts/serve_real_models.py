"""The `openai` client asks SmolLM2 and SmolVLM through `treadle serve`, and must get stock's greedy answers.

It tries text, a tool call and an image, each whole and streamed.
"""

import base64
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from served_command import treadle_serve
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from served import TEMPLATES, client_of, said

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_TOKENS = 48
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "The weather.", "parameters": CITY}}]


def greedy(model, tokenizer, inputs):
    tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def check(label, url, expected, **settings):
    """Return whether the whole and the streamed answer both have the expected content and calls."""
    found = [said(client_of(url), stream, temperature=0, max_tokens=MAX_TOKENS, **settings) for stream in (False, True)]
    same = all(answer[1:3] == expected for answer in found)
    print(f"{label}: {expected!r}: {'the same' if same else found}")
    return same


def weather_chat():
    """Return a chat with worked calls, since so small a model calls a tool only by example."""
    messages = []
    for number, city in enumerate(("Paris", "Oslo")):
        call = {
            "id": f"c{number}",
            "type": "function",
            "function": {"name": "get_weather", "arguments": {"city": city}},
        }
        messages += [
            {"role": "user", "content": f"What is the weather in {city}?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
    return [*messages, {"role": "user", "content": "What is the weather in Lima?"}]


def text_and_call(folder):
    # SmolLM2's own template prints no tools, so it gets a second one for requests that have them.
    source = snapshot_download(TEXT_MODEL, allow_patterns=["config.json", "generation_config.json", "*.safetensors"])
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        shutil.copy(Path(source, name), folder)
    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    with_tools = (TEMPLATES / "qwen2_5.jinja").read_text()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": with_tools}
    tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def stock(messages, tools=None):
        inputs = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_tensors="pt")
        return greedy(model, tokenizer, inputs)

    question = [{"role": "user", "content": "Write a greeting in French, with an emoji."}]
    call = json.loads(stock(weather_chat(), TOOLS).removeprefix("<tool_call>").partition("</tool_call>")[0])
    with treadle_serve(folder) as (_, url):
        same = check("text", url, (stock(question), []), messages=question)
        expected = ("", [(call["name"], call["arguments"])])
        return check("tool call", url, expected, messages=weather_chat(), tools=TOOLS) and same


def image():
    picture = Image.new("RGB", (400, 100), "white")
    ImageDraw.Draw(picture).ellipse((160, 10, 240, 90), fill="red")
    question = {"type": "text", "text": "Describe this picture."}
    processor = AutoProcessor.from_pretrained(IMAGE_MODEL)
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, question]}], add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=[picture], return_tensors="pt")
    expected = greedy(AutoModelForImageTextToText.from_pretrained(IMAGE_MODEL, dtype=torch.float32), processor, inputs)

    file = io.BytesIO()
    picture.save(file, "PNG")
    data_url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": data_url}}, question]
    with treadle_serve(IMAGE_MODEL) as (_, url):
        return check("image", url, (expected, []), messages=[{"role": "user", "content": content}])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all([text_and_call(scratch), image()]))
