"""Tiny random models that see and hear, with their stock processors, and files and rows for them."""

import json
import wave

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

import tiny
import tiny_recent_media

QWEN_TOKENS = {
    **{"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "audio_token": "<|AUDIO|>"},
    **{"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"},
    **{"audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"},
}
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
    "{% elif p.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As SmolVLM's does, it looks at the kind of a message's first part.
SMOL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ':' if m.content[0].type == 'image' else '\n' }}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]

ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
TEXT = tiny.COMMON | {"vocab_size": 269}
QWEN3 = TEXT | ROPE | {"head_dim": 16}
MOE = tiny.MOE | {"moe_intermediate_size": 24, "num_experts": 4, "router_aux_loss_coef": 0.1}
HYBRID = QWEN3 | {
    **{"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    # At 8, stock transformers' own gradients in fp32 and fp64 differ by more than the tests allow.
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "rope_parameters": {**ROPE["rope_parameters"], "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
EYES = PATCHES | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
WINDOWS = EYES | {"window_size": 16, "fullatt_block_indexes": [1]}
DEEP = EYES | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
THREE = {"num_hidden_layers": 3}  # what is added to an image's rows after the last layer reaches no target
EARS = {
    **{"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "output_dim": 64},
    **{"num_mel_bins": 16, "n_window": 50, "initializer_range": 0.1},
}
COARSE = {"patch_size": 28}  # their processors scale each frame up to 100,000 pixels
SIGHT, ALL = ("image", "video"), ("image", "video", "audio")
# Each with its processor, what it takes, and its configs for text, vision and audio.
FAMILIES = {
    "qwen2_vl": ("Qwen2VL", SIGHT, TEXT | ROPE, PATCHES | {"embed_dim": 32, "hidden_size": 64}),
    "qwen2_5_vl": ("Qwen2_5_VL", SIGHT, TEXT | ROPE, WINDOWS),
    "qwen3_vl": ("Qwen3VL", SIGHT, QWEN3 | THREE, DEEP),
    "qwen3_vl_moe": ("Qwen3VL", SIGHT, QWEN3 | THREE | MOE, DEEP),
    "qwen3_5": ("Qwen3VL", SIGHT, HYBRID, EYES | {"num_position_embeddings": 16}),
    "qwen3_5_moe": ("Qwen3VL", SIGHT, HYBRID | MOE | {"shared_expert_intermediate_size": 16}, EYES),
    "qwen2_5_omni": ("Qwen2_5Omni", ALL, TEXT | ROPE, WINDOWS | COARSE | {"window_size": 112}, EARS),
    "qwen3_omni_moe": ("Qwen3OmniMoe", ALL, QWEN3 | THREE | MOE, DEEP | COARSE, EARS | {"downsample_hidden_size": 8}),
    "idefics3": (
        "Idefics3",
        ("image",),
        TEXT | {"model_type": "llama"},
        {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"image_size": 16, "patch_size": 4, "initializer_range": 0.1},
    ),
    **tiny_recent_media.FAMILIES,
}


def processor(family):
    if family in tiny_recent_media.FAMILIES:
        return FAMILIES[family][0]().processor
    name, kinds, _, vision = FAMILIES[family][:4]
    if name == "Idefics3":
        words = tiny.tokenizer(chat_template=SMOL_TEMPLATE)
        words.add_tokens(SMOL_TOKENS, special_tokens=True)
        images = hf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return hf.Idefics3Processor(images, words, image_seq_len=4, chat_template=SMOL_TEMPLATE)
    patch = vision["patch_size"]
    sizes = {
        "patch_size": patch,
        "size": {"shortest_edge": 4 * patch**2 * (1 + patch // 7), "longest_edge": 256 * patch**2},
    }
    videos = hf.Qwen3VLVideoProcessor if name == "Qwen3VL" else hf.Qwen2VLVideoProcessor
    parts = {"image_processor": hf.Qwen2VLImageProcessor(**sizes), "chat_template": QWEN_TEMPLATE}
    parts["video_processor"] = videos(**sizes, cap_pixels_per_frame=False)
    if "audio" in kinds:
        parts["feature_extractor"] = hf.WhisperFeatureExtractor(feature_size=16, chunk_length=5)
    words = tiny.tokenizer(chat_template=QWEN_TEMPLATE, extra_special_tokens=QWEN_TOKENS)
    return getattr(hf, f"{name}Processor")(tokenizer=words, **parts)


def save(family, folder, **changes):
    if family in tiny_recent_media.FAMILIES:
        return tiny_recent_media.save(family, folder, **changes)
    _, _, text, vision, *audio = FAMILIES[family]
    own = processor(family)
    tokens = {**QWEN_TOKENS, "image_token": own.image_token}
    ids = {
        f"{name.replace('bos', 'start').replace('eos', 'end')}_id": own.tokenizer.convert_tokens_to_ids(token)
        for name, token in tokens.items()
        if token in own.tokenizer.get_vocab()
    }
    parts = {"text_config": text | changes, "vision_config": vision, **ids, "tie_word_embeddings": False}
    if audio:
        parts |= {"audio_config": audio[0], "position_id_per_seconds": 25, "seconds_per_chunk": 2}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family + "_thinker" * len(audio), **parts)
    tiny.roughened(hf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    own.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if audio:  # the whole model, of which the thinker is a part
        thinker = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({"model_type": family, "thinker_config": thinker}))
        tensors = {f"thinker.{name.removeprefix('thinker.')}": tensor for name, tensor in tensors.items()}
        tensors["talker.model.norm.weight"] = torch.rand(7)
        (folder / "spk_dict.pt").write_bytes(b"voices, which are never unpickled")
    if family == "qwen3_vl_moe":  # as it was published
        turn = {name: tensor for name, tensor in tensors.items() if name.endswith("experts.gate_up_proj")}
        if all(tensor.shape[2] == 64 for tensor in turn.values()):
            tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


RATE, FPS = 16000, 10


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)


def tone(seconds, rate=RATE):
    times = np.arange(int(seconds * rate)) / rate
    return (8000 * np.sin(2 * np.pi * (300 + 200 * times) * times)).astype(np.int16)


def write_sound(path, samples, rate=RATE):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.ndim, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())


def write_clip(path, frames, samples=None, stamps=None, fps=FPS):
    """Without loss."""
    import av  # only here, so that the GPU tests run on a machine without it

    with av.open(str(path), "w") as file:
        video = file.add_stream("ffv1", rate=fps, width=frames.shape[2], height=frames.shape[1], pix_fmt="bgr0")
        audio = samples is not None and file.add_stream("pcm_s16le", rate=RATE, layout="mono")
        for frame, stamp in zip(frames, stamps or range(len(frames)), strict=True):
            (picture := av.VideoFrame.from_ndarray(frame, format="rgb24")).pts = stamp
            file.mux(video.encode(picture))
        file.mux(video.encode())
        if audio:
            (heard := av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")).sample_rate = RATE
            file.mux([*audio.encode(heard), *audio.encode()])


PICTURES = {"wide.png": (16, 32), "tall.png": (24, 16), "small.png": (8, 8), "other.png": (16, 32, 1)}
CLIPS = {"silent.mkv": (20, None), "loud.mkv": (30, 3)}  # frames, and seconds of sound
SOUNDS = {"tone.wav": 1.3, "beep.wav": 0.4, "long.wav": 31}  # seconds


def picture(name):
    height, width, *flipped = PICTURES[name]
    return 255 - pixels(height, width) if flipped else pixels(height, width)


def write_files(folder):
    for name in PICTURES:
        Image.fromarray(picture(name)).save(folder / name)
    for name, (frames, seconds) in CLIPS.items():
        write_clip(folder / name, pixels(frames, 8, 16), seconds and tone(seconds))
    for name, seconds in SOUNDS.items():
        write_sound(folder / name, tone(seconds))
    return folder


def row(*turns, **columns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)], **columns}


def rows(family):
    """Two steps of three. Each has a row of text alone, and between them they have all that the family takes."""
    kinds = FAMILIES[family][1]
    if kinds == ("audio",):
        return _sound_rows()
    seen, heard = (row("<image>Hm?", "Hm!", images="small.png"),) * 2
    if "video" in kinds:
        seen = row("Is?<video> <image>", "Yes", videos=["silent.mkv"], images=["small.png"])
        heard = row("<video>And?", "Loud", videos=["loud.mkv"])
    elif "audio" in kinds:
        seen = row("<audio>Is? <image>", "Yes", images=["small.png"], audios=["tone.wav"])
    if family == "glm4v":  # stock transformers fails on an image and a video in one row
        seen = row("Is?<video>", "Yes", videos=["silent.mkv"])
    if kinds == ALL:
        seen = row("<audio>Is?<video> <image>", "Yes", videos=["silent.mkv"], images=["small.png"], audios=["tone.wav"])
    return [
        row("<image>What?", "Noise", "And <image> now?", "More", images=["wide.png", "tall.png"]),
        row("Hi", "Hello there"),
        heard,
        seen,
        row("Count", "1, 2, 3, 4"),
        row("See <image>", "I do", images=["tall.png"]),
    ]


def _sound_rows():
    return [
        row("<audio>What?", "A tone", "And <audio> now?", "More", audios=["tone.wav", "beep.wav"]),
        row("Hi", "Hello there"),
        row("<audio>Hm?", "Hm!", audios=["beep.wav"]),
        row("<audio>Is?", "Yes", audios=["tone.wav"]),
        row("Count", "1, 2, 3, 4"),
        row("Hear <audio>", "I do", audios=["long.wav"]),
    ]


def asking(family, text, answer, which=0):
    """A row with one of three images or, if the family takes none, of three sounds. The first two are equally long."""
    if "image" in FAMILIES[family][1]:
        return row(f"{text}<image>", answer, images=[("wide.png", "other.png", "small.png")[which]])
    return row(f"{text}<audio>", answer, audios=[list(SOUNDS)[which]])
