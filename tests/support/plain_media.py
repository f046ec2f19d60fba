"""The oracle for any family: the stock processor on a whole row, and the stock eager model on each row by itself."""

import functools
import re

import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor

import plain
import tiny_media
import tiny_recent_media

_processor = functools.cache(AutoProcessor.from_pretrained)


@functools.cache
def _family(folder):
    return AutoConfig.from_pretrained(folder).model_type


def _waveform(seconds):
    return tiny_media.tone(seconds).astype("float32") / 32768


def _parts(text):
    pieces = re.split("<(image|video|audio)>", text)
    return [{"type": piece} if i % 2 else {"type": "text", "text": piece} for i, piece in enumerate(pieces) if piece]


def encoded(folder, row, prompt=False):
    """The model's inputs, with labels. The media are made again, and not decoded."""
    if "input_ids" in row:
        return {name: torch.tensor([values]) for name, values in row.items()}
    processor, given = _processor(folder), {}
    family = _family(folder)
    messages = row["messages"]
    names = {kind: [n] if isinstance(n := row.get(kind, []), str) else n for kind in ("images", "videos", "audios")}
    if names["images"]:
        given["images"] = [[Image.fromarray(tiny_media.picture(name)) for name in names["images"]]]
    if names["audios"]:
        given["audio"] = [_waveform(tiny_media.SOUNDS[name]) for name in names["audios"]]
    for name in names["videos"]:
        count, seconds = tiny_media.CLIPS[name]
        picks = list(range(0, count, tiny_media.FPS // 2))
        facts = {"fps": tiny_media.FPS, "total_num_frames": count, "frames_indices": picks}
        given |= {"videos": [tiny_media.pixels(count, 8, 16)[picks]], "video_metadata": [facts]}
        given |= {"do_sample_frames": False, "fps": 2}
        if seconds and family == "gemma4":  # it takes a video's sound as a clip after it
            given |= {"audio": [_waveform(seconds)]}
            messages = [one | {"content": one["content"].replace("<video>", "<video><audio>")} for one in messages]
        elif seconds and hasattr(processor, "feature_extractor"):
            given |= {"audio": [_waveform(seconds)]}
            new = {"load_audio_from_video": True, "audio_from_video_indices": [0]}
            given |= new if hasattr(processor, "load_audio_from_video") else {"use_audio_in_video": True}
    messages = [message | {"content": _parts(message["content"])} for message in messages]
    turns = tiny_recent_media.FAMILIES[family][2] if family in tiny_recent_media.FAMILIES else tiny_recent_media.CHATML
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, tokenize=False)
    if not prompt and not turns.assistant_end:
        text += processor.tokenizer.eos_token
    outputs = (
        _voxtral(processor, text, **given)
        if family == "voxtral"
        else processor(text=[text], return_tensors="pt", **given)
    )
    inputs = {name: value for name, value in outputs.items() if torch.is_tensor(value)}
    inputs |= {name: value.float() for name, value in inputs.items() if value.dtype == torch.bfloat16}
    ids, labels = inputs["input_ids"][0].tolist(), torch.full_like(inputs["input_ids"], -100)
    header = processor.tokenizer.encode(turns.assistant or turns.user_end)
    for start in (at + len(header) for at in range(len(ids) - len(header)) if ids[at : at + len(header)] == header):
        end = ids.index(processor.tokenizer.eos_token_id, start) + 1
        labels[0, start:end] = inputs["input_ids"][0, start:end]
    heard = {"load_audio_from_video", "use_audio_in_video"} & given.keys()
    return inputs | {"labels": labels} | ({"use_audio_in_video": True} if heard else {})


def _voxtral(processor, text, audio=()):
    """Its processor needs mistral-common for the tokens. `test_recent_media.py` compares these with that library's."""
    options = {"sampling_rate": tiny_media.RATE, "padding": True, "truncation": False, "pad_to_multiple_of": 480_000}
    clips = [processor._retrieve_input_features([one], 3000, **options, return_tensors="pt") for one in audio]
    first, *others = text.split("[AUDIO]")
    for chunks, rest in zip(clips, others, strict=True):
        first += "[BEGIN_AUDIO]" + "[AUDIO]" * len(chunks) * tiny_recent_media.CHUNK_TOKENS + rest
    features = {"input_features": torch.cat(clips)} if clips else {}
    return dict(processor.tokenizer([first], return_tensors="pt")) | features


def log_probs(model, inputs, **more):
    """At the labels, and the model's whole output."""
    labels = inputs["labels"][0, 1:]
    output = model(**{name: value for name, value in inputs.items() if name != "labels"}, use_cache=False, **more)
    every = output.logits[0, :-1].float().log_softmax(-1)
    return every[labels != -100].gather(1, labels[labels != -100, None])[:, 0], output


def train(model, folder, steps, optimizer=None):
    """A mixture's balance loss is that of all the step's tokens together."""
    (weights, adam), history = plain.optimizer_for(model), plain.History()
    config = model.config.get_text_config()
    balance = getattr(config, "router_aux_loss_coef", 0) if config.model_type != "deepseek_v3" else 0
    inner = []  # in transformers 5.17, only the decoder of Qwen3-Omni gives its routers' scores
    if balance:
        model.get_decoder().register_forward_hook(lambda _, __, output: inner.append(output))
    for rows in steps:
        inner.clear()
        more = {"output_router_logits": True} if balance else {}
        found, outputs = zip(*(log_probs(model, encoded(folder, row), **more) for row in rows), strict=True)
        loss = -torch.cat(found).mean()
        if balance:
            outputs = outputs if outputs[0].router_logits else inner
            scores = torch.cat([layer.flatten(0, -2) for output in outputs for layer in output.router_logits])
            picks = scores.topk(config.num_experts_per_tok).indices.flatten().bincount(minlength=scores.shape[1])
            loss = loss + balance * scores.shape[1] * (picks / len(scores) * scores.softmax(-1).mean(0)).sum()
        # A tower that a step does not use has a gradient of zero, like an idle expert. An indexer never has one.
        for name, weight in weights.items():
            weight.grad = None if ".indexer." in name else torch.zeros_like(weight)
        plain.update(loss, weights, optimizer or adam, history)
    return history
