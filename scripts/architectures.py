"""Trains a tiny model of every causal architecture in transformers for one step, against the stock model.

It takes some minutes. Name model types as arguments to try only those.
"""

import contextlib
import io
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import treadle
from treadle.models.stock import skeleton
from treadle.verification.miniature import without_dropout

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import plain
import tiny

SMALL = {
    **tiny.COMMON,
    **dict.fromkeys(["head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "rotary_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "sliding_window"], 8),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "decoder_ffn_dim"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "decoder_attention_heads"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["num_experts_per_tok", "decoder_layers"], 2),
    "num_hidden_layers": 4,
    "num_key_value_heads": 4,
    "is_decoder": True,
}
ROWS = tiny.token_rows(4)


def stock_step(kind, folder):
    """Save a tiny model, and return its loss and gradients. Many configs cannot be made small in this one way."""
    default = transformers.AutoConfig.for_model(kind)
    given = {key: value for key, value in SMALL.items() if hasattr(default, key)}
    if "qk_rope_head_dim" in given:
        given.pop("head_dim", None)
    config = transformers.AutoConfig.for_model(kind, **given)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < 2e7
    torch.manual_seed(0)
    tiny.save(transformers.AutoModelForCausalLM.from_config(config), folder)
    without_dropout(folder / "config.json")
    model, loss = plain.load(folder), 0
    for name, weight in skeleton(model.config, False).named_parameters():  # loading thaws fixed sinusoidal tables
        model.get_parameter(name).requires_grad_(weight.requires_grad)
    for row in ROWS:
        logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        loss += F.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum")
    (loss := loss / sum(label != -100 for row in ROWS for label in row["labels"])).backward()
    assert loss.isfinite()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def outcome(kind, folder):
    try:
        loss, grads = stock_step(kind, folder / "model")
    except Exception:
        return "no tiny stock model", ""
    recipe = {
        "model": {"name": folder / "model"},
        "data": {"train": tiny.write_rows(folder / "rows.jsonl", ROWS)},
        "moe": {"balance_loss": 0},
        "optimizer": plain.ADAM,
        "train": {"precision": "fp32", "device": "cpu"},
        "output": {"dir": folder / "run"},
    }
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            result = treadle.train(recipe)
        found = plain.history(result.folder)
        assert abs(found.losses[0] / loss - 1) <= 1e-5, "loss"
        plain.assert_close(found.grads[0], grads, 1e-4)
        exported = plain.load(result.model).state_dict()
        for weights in (exported, found.weights) if kind == "youtu" else ():  # its class zeroes this row on loading
            weights["model.embed_tokens.weight"][SMALL["pad_token_id"]] = 0
        plain.assert_close(exported, found.weights, 0)
    except treadle.InputError as error:
        return "refused", str(error)
    except Exception as error:
        return "FAILED", repr(error)[:300]
    reason = re.search(r"one at a time, since (.*)", printed.getvalue())
    return ("equal, one sample at a time", reason[1]) if reason else ("equal, packed", "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    kinds = defaultdict(list)
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as name:
            status, detail = outcome(kind, Path(name))
        kinds[status].append(kind)
        print(f"{kind:28}{status:30}{detail}", flush=True)
    print({status: len(names) for status, names in kinds.items()})
    sys.exit("FAILED" in kinds)
