"""Small trained tokenizers, each with the normalizer, pre-tokenizer, decoder and added tokens of a real family."""

import functools
import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tiny import CHATML

SIZE = 768  # the length of every tokenizer, unless a test asks for another
WORDS = (
    *("the", "The", "THE", "and", "model", "token", "Hello", "world", "camelCase", "HTTPServer", "user", "a", "I"),
    *("it's", "don't", "we'll", "I'M", "THEY'RE", "you've", "'d", "'", "1", "12", "123", "2024", "1234567", "3.14"),
    *(".", ",", "!", "?", "...", "--", "/", "://", "(", ")", "{", '"', "$", "+=", "<", ">", "_", "#", "~", "`"),
)
ACCENTED = ("café", "naïve", "señor", "über", "straße", "привет", "γειά")
CAPITALS = ("École", "ÜBER", "caféÉcole", "ПриВет", "éÉ")
MARKED = ("नमस्ते", "สวัสดี", "❤️")  # with combining marks that no normalizer composes
SYMBOLS = ("你好", "世界", "こんにちは", "안녕", "。", "😀", "🦙", "👩‍💻", "½", "٣٤", "€", "—", "\xa0", "\u3000")
SPACES = ("", "", " ", " ", " ", " ", "  ", "   ", " " * 9, "\n", "\n\n", "\n\n\n", "\t", "\t\t", " \n", "\r\n", "\n  ")
PIECES = WORDS + ACCENTED + CAPITALS + MARKED + SYMBOLS

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACING = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACING
QWEN2 = LLAMA3.replace("{1,3}", "")
LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
UPPER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
TEKKEN = LOWER + "|" + UPPER + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACING
GPT4O = f"{LOWER}{CONTRACTIONS}?|{UPPER}{CONTRACTIONS}?" + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACING
DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ\u30a0-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
DEEPSEEK_CODER = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+")


def template(turn, generation_prompt, start="{{ bos_token }}"):
    """Return a chat template that writes each message as `turn`, in which ROLE and TEXT stand for its parts."""
    turn = turn.replace("ROLE", "' + m['role'] + '").replace("TEXT", "' + m['content'] + '")
    loop = "{% for m in messages %}{{ '" + turn + "' }}{% endfor %}"
    return start + loop + "{% if add_generation_prompt %}{{ '" + generation_prompt + "' }}{% endif %}"


HEADERS = template(
    "<|start_header_id|>ROLE<|end_header_id|>\n\nTEXT<|eot_id|>", "<|start_header_id|>assistant<|end_header_id|>\n\n"
)
TURNS = template("<start_of_turn>ROLE\nTEXT<end_of_turn>\n", "<start_of_turn>assistant\n")
PHI = template("<|ROLE|>\nTEXT<|end|>\n", "<|assistant|>\n", start="")
ZEPHYR = template("<|ROLE|>\nTEXT</s>\n", "<|assistant|>\n", start="")
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m['role'] == 'assistant' %}{{ ' ' + m['content'] + eos_token }}"
    "{% else %}{{ '[INST] ' + m['content'] + '[/INST]' }}{% endif %}{% endfor %}"
)


def texts(count, seed=0, pieces=PIECES):
    """Return random texts of `pieces` with all sorts of whitespace between them."""
    draw = random.Random(seed)
    return [
        "".join(draw.choice(SPACES) + draw.choice(pieces) for _ in range(draw.randint(1, 12))) + draw.choice(SPACES)
        for _ in range(count)
    ]


def special(*contents, **options):
    return [AddedToken(content, special=True, normalized=False, **options) for content in contents]


def ordinary(*contents, **options):
    return [AddedToken(content, special=False, normalized=False, **options) for content in contents]


def splits(*patterns, behavior="isolated", invert=False):
    return [pre_tokenizers.Split(Regex(pattern), behavior, invert) for pattern in patterns]


@functools.cache
def _trained(byte_level, size):
    """Return the tokens and merges of a BPE model of `size` tokens."""
    core = Tokenizer(models.BPE())
    if byte_level:
        # With no regex, merges cross every boundary, so that a wrong split shows in the tokens.
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        corpus = texts(1500)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace()
        alphabet = []
        corpus = [word for text in texts(1500, pieces=WORDS + ACCENTED + SYMBOLS[:3]) for word in text.split()]
    core.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    model = json.loads(core.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(merge) for merge in model["merges"]]


def byte_level(size, steps, added, use_regex=False, normalizer=None, ignore_merges=False):
    tokens, merges = _trained(True, size - len(added))
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, ignore_merges=ignore_merges))
    core.normalizer = normalizer
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    core.pre_tokenizer = pre_tokenizers.Sequence([*steps, last]) if steps else last
    core.decoder = decoders.ByteLevel()
    core.add_tokens(added)
    return core


def sentencepiece(size, first, added=(), normalizer=None, pre_tokenizer=None, strips=True):
    """`first` are the added tokens that the model holds too, as its first ones."""
    fixed = [token.content for token in first] + [f"<0x{byte:02X}>" for byte in range(256)]
    runs = [run for run in ("▁" * length for length in range(2, 7)) if run not in fixed]
    learned, _ = _trained(False, size - len(fixed) - len(runs) - len(added))
    vocab = {token: i for i, token in enumerate(fixed + learned + runs)}
    # As transformers converts a SentencePiece model: every way to split a token in two is a merge.
    pairs = [(token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token))]
    merges = [(left, right) for left, right in pairs if left in vocab and right in vocab]
    core = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    core.normalizer = normalizer
    core.pre_tokenizer = pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips else steps)
    core.add_tokens([*first, *added])
    return core


CHATML_TOKENS = special("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHATML_NAMES = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": CHATML}
LLAMA2_TOKENS = special("<unk>", "<s>", "</s>")
LLAMA2_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": INST}
INST_TOKENS = special("[INST]", "[/INST]", "[TOOL_CALLS]")
LEGACY = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
DIGITS = pre_tokenizers.Digits(individual_digits=True)
# The arguments of `byte_level` or `sentencepiece`, and those of the transformers tokenizer.
BYTE_LEVEL = {
    "gpt2": ({"steps": [], "use_regex": True, "added": CHATML_TOKENS}, CHATML_NAMES),
    "smollm": ({"steps": [DIGITS], "use_regex": True, "added": CHATML_TOKENS}, CHATML_NAMES),  # Granite 3 too
    "llama3": (
        {
            "steps": splits(LLAMA3),
            "ignore_merges": True,
            "added": special("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>")
            + special("<|eom_id|>", "<|eot_id|>", "<|python_tag|>"),
        },
        {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "chat_template": HEADERS},
    ),
    "qwen2": (
        {
            "steps": splits(QWEN2),
            "normalizer": normalizers.NFC(),
            "added": CHATML_TOKENS + ordinary("<tool_call>", "</tool_call>", "<think>", "</think>"),
        },
        CHATML_NAMES,
    ),
    "tekken": ({"steps": splits(TEKKEN), "ignore_merges": True, "added": LLAMA2_TOKENS + INST_TOKENS}, LLAMA2_NAMES),
    "phi4": ({"steps": splits(LLAMA3, behavior="removed", invert=True), "added": CHATML_TOKENS}, CHATML_NAMES),
    "gpt4o": ({"steps": splits(GPT4O, behavior="removed", invert=True), "added": CHATML_TOKENS}, CHATML_NAMES),
    "deepseek3": (
        {"steps": splits(*DEEPSEEK3), "normalizer": normalizers.Sequence([]), "added": CHATML_TOKENS},
        CHATML_NAMES,
    ),
    "deepseek_coder": ({"steps": [*splits(*DEEPSEEK_CODER), DIGITS], "added": CHATML_TOKENS}, CHATML_NAMES),
}
SENTENCEPIECE = {
    "llama2": ({"first": LLAMA2_TOKENS, "normalizer": LEGACY}, LLAMA2_NAMES),
    "mistral": (
        {
            "first": LLAMA2_TOKENS + INST_TOKENS,
            "pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        },
        LLAMA2_NAMES,
    ),
    "zephyr": (
        {"first": LLAMA2_TOKENS, "pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="always", split=False)},
        LLAMA2_NAMES | {"chat_template": ZEPHYR},
    ),
    "phi3": (
        {
            "first": special("<unk>", "<s>") + ordinary("</s>", rstrip=True),
            "added": special("<|endoftext|>")
            + special("<|assistant|>", "<|system|>", "<|end|>", "<|user|>", rstrip=True),
            "normalizer": LEGACY,
        },
        LLAMA2_NAMES | {"eos_token": "<|endoftext|>", "chat_template": PHI},
    ),
    "gemma": (
        {
            "first": special("<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>")
            + ordinary("\n", "\n\n", "\n\n\n", "\t", "\t\t", "▁▁", "▁▁▁", "<table>"),
            "normalizer": normalizers.Replace(" ", "▁"),
            "pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous"),
            "strips": False,
        },
        {
            "bos_token": "<bos>",
            "eos_token": "<eos>",
            "pad_token": "<pad>",
            "unk_token": "<unk>",
            "chat_template": TURNS,
        },
    ),
}
KINDS = (*BYTE_LEVEL, *SENTENCEPIECE)
SAMPLE_CHAT = [{"role": role, "content": "Name a fibre."} for role in ("user", "assistant", "user")]


def tokenizer(kind, size=SIZE, **changes):
    """Return a new tokenizer of `size` tokens, with a chat template. `changes` replace arguments in its table."""
    build, table = (byte_level, BYTE_LEVEL) if kind in BYTE_LEVEL else (sentencepiece, SENTENCEPIECE)
    arguments, names = table[kind]
    core = build(size, **arguments | changes)
    bos = names.get("bos_token")
    if bos:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    return PreTrainedTokenizerFast(tokenizer_object=core, **names)
