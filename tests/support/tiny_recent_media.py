"""Tiny Gemma, Mistral, Llama 4, GLM, InternVL and LFM2 models with media: each one's stock processor, and its config.

The templates follow the real ones in their turn markers, and in what they write for an image or a clip.
"""

import base64
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import transformers as hf

import tiny


@dataclass(frozen=True)
class Turns:
    """How a template frames the user's turn and the assistant's."""

    start: str
    user: str
    user_end: str
    assistant: str
    assistant_end: str  # a stop token
    between: str = ""

    def template(self, **placeholders):
        cases = "".join(f"{{% elif p.type == '{kind}' %}}{{{{ {text!r} }}}}" for kind, text in placeholders.items())
        parts = (
            f"{{% for p in m.content %}}{{% if p.type == 'text' %}}{{{{ p.text }}}}{cases}{{% endif %}}{{% endfor %}}"
        )
        return (
            f"{{{{ {self.start!r} }}}}{{% for m in messages %}}"
            f"{{{{ {self.assistant!r} if m.role == 'assistant' else {self.user!r} }}}}"
            f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
            f"{{{{ ({self.assistant_end!r} if m.role == 'assistant' else {self.user_end!r}) + {self.between!r} }}}}"
            f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {self.assistant!r} }}}}{{% endif %}}"
        )


CHATML = Turns("", "<|im_start|>user\n", "<|im_end|>", "<|im_start|>assistant\n", "<|im_end|>", "\n")
GEMMA3 = Turns("<bos>", "<start_of_turn>user\n", "<end_of_turn>", "<start_of_turn>model\n", "<end_of_turn>", "\n")
GEMMA4 = Turns("<bos>", "<|turn>user\n", "<turn|>", "<|turn>model\n", "<turn|>", "\n")
MISTRAL = Turns("<s>", "[INST]", "[/INST]", "", "</s>")
LLAMA4 = Turns(
    "<|begin_of_text|>",
    "<|header_start|>user<|header_end|>\n\n",
    "<|eot|>",
    "<|header_start|>assistant<|header_end|>\n\n",
    "<|eot|>",
)
GLM = Turns("[gMASK]<sop>", "<|user|>\n", "", "<|assistant|>\n", "")  # the next turn's header ends an answer

VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
VIT |= {"image_size": 16, "initializer_range": 0.1}
SQUARE = {"size": {"height": 16, "width": 16}}
# Shorter than an image, so that the window and two-way attention meet.
SLIDING = {"head_dim": 16, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}
SLIDING |= {"num_hidden_layers": 4}


@dataclass(frozen=True)
class Parts:
    """A family's processor and config. The sizes of the vocabulary and of the decoder are filled in later."""

    processor: object
    text: dict
    config: dict
    files: dict = field(default_factory=dict)  # further JSON files of the model's folder


def tokenizer(template, tokens, stop=None, whitespace=(), **named):
    """`tokens` and the `named` ones are added as special tokens, in that order."""
    words = tiny.tokenizer(chat_template=template)
    words.add_tokens(list(whitespace))
    words.add_tokens([*tokens, *named.values()], special_tokens=True)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words.backend_tokenizer,
        chat_template=template,
        eos_token=stop or words.eos_token,
        pad_token="<|endoftext|>",
        extra_special_tokens=named or None,
    )


def gemma3_tokenizer(template, **named):
    """As in the real one, runs of line breaks are added tokens. They merge across an image's edge."""
    turns = ["<bos>", "<start_of_turn>", "<end_of_turn>"]
    return tokenizer(template, turns, "<end_of_turn>", whitespace=["\n\n", "\n\n\n", "\n\n\n\n"], **named)


def gemma3():
    template = GEMMA3.template(image="<start_of_image>")
    words = gemma3_tokenizer(
        template, boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessor(**SQUARE), words, template, image_seq_length=4)
    config = {"vision_config": VIT | {"vision_use_head": False}, "mm_tokens_per_image": 4}
    ids = {f"{name}_token_index": getattr(words, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    return Parts(processor, SLIDING, config | ids)


def gemma3n():
    pytest.importorskip("timm")
    template = GEMMA3.template(image="<image_soft_token>", audio="<audio_soft_token>")
    # The towers embed the last ids: first vision's and then audio's, the very last of which pads a short sound.
    named = {"boi_token": "<start_of_image>", "boa_token": "<start_of_audio>"}
    named |= {"eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    named |= {"eoa_token": "<end_of_audio>", "audio_token": "<audio_soft_token>", "last_token": "<unused>"}
    words = gemma3_tokenizer(template, **named)
    sound = hf.Gemma3nAudioFeatureExtractor(feature_size=16)
    images = hf.SiglipImageProcessor(size={"height": 64, "width": 64})
    processor = hf.Gemma3nProcessor(sound, images, words, template, audio_seq_length=24, image_seq_length=4)
    vision = {"vocab_offset": words.eoi_token_id, "vocab_size": 2, "label_names": ["a", "b"]}
    vision |= {"architecture": "test_efficientnet_gn", "hidden_size": 256}  # stages of blocks, as in MobileNetV5
    audio = {"vocab_offset": words.eoa_token_id, "vocab_size": 3, "input_feat_size": 16, "hidden_size": 16}
    audio |= {"conf_num_attention_heads": 2, "conf_num_hidden_layers": 1, "sscp_conv_channel_size": [4, 4]}
    text = SLIDING | {"vocab_size_per_layer_input": words.eoi_token_id, "hidden_size_per_layer_input": 8}
    text |= {"num_kv_shared_layers": 2, "laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]}
    config = {"vision_config": vision, "audio_config": audio}
    config |= {"vision_soft_tokens_per_image": 4, "audio_soft_tokens_per_image": 24}
    ids = {f"{name}_id": getattr(words, f"{name}_id") for name in named if name != "last_token"}
    return Parts(processor, text, config | ids)


def gemma4():
    """It has what the small models have (per-layer inputs, shared KV, audio), and the large ones' two-way attention."""
    template = GEMMA4.template(image="<|image|>", video="<|video|>", audio="<|audio|>")
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    words = tokenizer(template, ["<bos>", "<|turn>", "<turn|>", "<|video|>"], "<turn|>", **named)
    patches = {"patch_size": 2, "pooling_kernel_size": 2}
    images = hf.Gemma4ImageProcessor(**patches, max_soft_tokens=70)
    videos = hf.Gemma4VideoProcessor(**patches, max_soft_tokens=70, do_resize=False)
    processor = hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(feature_size=8), images, words, videos, template)
    vision = VIT | patches | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 32}
    vision |= {"use_clipped_linears": True, "standardize": True}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 24}
    audio |= {"subsampling_conv_channels": [8, 4], "initializer_range": 0.1}
    text = SLIDING | {"global_head_dim": 32, "num_kv_shared_layers": 2, "use_bidirectional_attention": "vision"}
    text |= {"vocab_size_per_layer_input": len(words), "hidden_size_per_layer_input": 8}
    ids = {f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in ("image", "video", "audio")}
    return Parts(processor, text, {"vision_config": vision, "audio_config": audio, **ids})


def mistral3():
    template = MISTRAL.template(image="[IMG]")
    words = tokenizer(template, ["<s>", "</s>", "[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"], "</s>")
    images = hf.PixtralImageProcessor(size={"longest_edge": 24}, patch_size=2)
    processor = hf.PixtralProcessor(images, words, patch_size=2, spatial_merge_size=2, chat_template=template)
    config = {"vision_config": VIT | {"image_size": 24, "patch_size": 2}, "image_token_index": processor.image_token_id}
    return Parts(processor, {"head_dim": 16, "sliding_window": None}, config)


def llama4():
    template = LLAMA4.template(image="<|image|>")
    names = "begin_of_text header_start header_end eot image image_start image_end patch tile_x_separator"
    words = tokenizer(template, [f"<|{name}|>" for name in [*names.split(), "tile_y_separator"]], "<|eot|>")
    images = hf.Llama4ImageProcessor(**SQUARE, max_patches=4)
    processor = hf.Llama4Processor(images, words, patch_size=4, chat_template=template)
    vision = VIT | {"intermediate_size": 4 * VIT["hidden_size"]}
    vision |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 24)
    text = {"head_dim": 16, "attention_chunk_size": 8, "no_rope_layers": [1, 0], "floor_scale": 8}
    text |= {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "intermediate_size_mlp": 96}
    text |= {"router_aux_loss_coef": 0.0}
    config = {"vision_config": vision, "image_token_index": words.convert_tokens_to_ids("<|patch|>")}
    return Parts(processor, text, config)


def glm4v():
    marks = {kind: (f"<|begin_of_{kind}|>", f"<|{kind}|>", f"<|end_of_{kind}|>") for kind in ("image", "video")}
    template = GLM.template(**{kind: "".join(tokens) for kind, tokens in marks.items()})
    turns = ["[gMASK]", "<sop>", "<|user|>", "<|assistant|>"]
    words = tokenizer(template, [*turns, *marks["image"], *marks["video"]], "<|user|>")
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    processor = hf.Glm4vProcessor(hf.Glm4vImageProcessor(**sizes), words, hf.Glm4vVideoProcessor(**sizes), template)
    vision = VIT | {"depth": 2, "num_heads": 2, "out_hidden_size": tiny.COMMON["hidden_size"]}
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    config = {"vision_config": vision}
    for kind, tokens in marks.items():
        keys = (f"{kind}_start_token_id", f"{kind}_token_id", f"{kind}_end_token_id")
        config |= dict(zip(keys, words.convert_tokens_to_ids(list(tokens)), strict=True))
    return Parts(processor, {"rope_parameters": rope}, config)


def internvl():
    template = CHATML.template(image="<IMG_CONTEXT>\n", video="<video>\n")
    named = {"start_image_token": "<img>", "end_image_token": "</img>"}
    words = tokenizer(template, [], **named, context_image_token="<IMG_CONTEXT>", video_token="<video>")
    images = hf.GotOcr2ImageProcessor(**SQUARE, max_patches=4)
    processor = hf.InternVLProcessor(images, words, hf.InternVLVideoProcessor(**SQUARE), 4, template)
    config = {"vision_config": VIT, "image_token_id": processor.image_token_id, "image_seq_length": 4}
    return Parts(processor, {"model_type": "qwen2"}, config)


def lfm2_vl():
    template = CHATML.template(image="<image>")
    tiles = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    words = tokenizer(template, ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *tiles])
    sizes = {"encoder_patch_size": 4, "tile_size": 16, "min_image_tokens": 2, "max_image_tokens": 4}
    images = hf.Lfm2VlImageProcessor(**sizes, max_tiles=4, max_pixels_tolerance=1.5)  # only the widest has tiles
    processor = hf.Lfm2VlProcessor(images, words, template)
    vision = VIT | {"num_patches": 16, "vision_use_head": False}
    config = {"vision_config": vision, "image_token_id": processor.image_token_id, "projector_hidden_size": 24}
    return Parts(processor, {"layer_types": ["conv", "full_attention"]}, config)


CHUNK_TOKENS = 15  # for 30 seconds of sound; the real Voxtral has 375


def tekken():
    """The contents of a `tekken.json` with a token for each byte, and the special ones at Voxtral's own ids."""
    names = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
    names += " [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]"
    special = dict(enumerate([*names.split(), "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"]))
    special |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    spectrogram = {"num_mel_bins": 16, "hop_length": 160, "window_size": 400}
    return {
        "config": {
            "pattern": r"\s+|\S+",
            "num_vocab_tokens": 256,
            "default_vocab_size": 256 + 35,
            "default_num_special_tokens": 35,
            "version": "v7",
        },
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": special.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(35)
        ],
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": CHUNK_TOKENS / 30,
            "audio_encoding_config": spectrogram,
            "chunk_length_s": 30.0,
        },
    }


def voxtral():
    """With a Jinja template. The real folder has only `tekken.json`, from which mistral-common writes one."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tekken.json").write_text(json.dumps(tekken()))
        core = hf.PreTrainedTokenizerFast.from_pretrained(folder).backend_tokenizer
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    template = MISTRAL.template(audio="[AUDIO]")
    words = hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named)
    processor = hf.VoxtralProcessor(hf.WhisperFeatureExtractor(feature_size=16), words)
    audio = {"hidden_size": 4, "intermediate_size": 4 * 1500 // CHUNK_TOKENS, "num_mel_bins": 16}
    audio |= {"num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.1}
    config = {"audio_config": audio, "audio_token_id": 24}
    return Parts(processor, {"head_dim": 16}, config, {"tekken.json": tekken()})


IMAGE, SIGHT = ("image",), ("image", "video")
# Each with the function that makes its parts, what it takes, and its turns.
FAMILIES = {
    "gemma3": (gemma3, IMAGE, GEMMA3),
    "gemma3n": (gemma3n, ("image", "audio"), GEMMA3),
    "gemma4": (gemma4, ("image", "video", "audio"), GEMMA4),
    "mistral3": (mistral3, IMAGE, MISTRAL),
    "llama4": (llama4, IMAGE, LLAMA4),
    "glm4v": (glm4v, SIGHT, GLM),
    "internvl": (internvl, SIGHT, CHATML),
    "lfm2_vl": (lfm2_vl, IMAGE, CHATML),
    "voxtral": (voxtral, ("audio",), MISTRAL),
}


def save(family, folder, **changes):
    parts = FAMILIES[family][0]()
    words = parts.processor.tokenizer
    vocabulary = {"vocab_size": len(words), "eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id}
    config = hf.AutoConfig.for_model(
        family, text_config=tiny.COMMON | vocabulary | parts.text | changes, **parts.config
    )
    torch.manual_seed(0)
    model = tiny.roughened(hf.AutoModelForMultimodalLM.from_config(config))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.any():  # such as Gemma 3's projection, which would hide every image
                tensor.normal_(0, 0.1)
            # These scale no attention scores. At 1, stock's own gradients move by 1e-4 when a weight's last bit does.
            if family in ("gemma3n", "gemma4") and name.endswith("q_norm.weight"):
                tensor *= 0.25
            if name.endswith(("put_min", "put_max")):  # Gemma 4's towers clamp to bounds that are stored
                tensor.fill_(2.0 if name.endswith("max") else -2.0)
    model.save_pretrained(folder)
    parts.processor.save_pretrained(folder)
    for name, contents in parts.files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder
