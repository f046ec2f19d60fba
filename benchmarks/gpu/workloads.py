"""The models and the rows that are trained. Models are made from configs, so nothing is downloaded."""

from dataclasses import dataclass, replace

QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8}
LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
LINEAR = "linear_attention"
FULL = "full_attention"


def _sizes(hidden, intermediate, layers, tied=True):
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131072,
    }


CONFIGS = {
    "llama-1b": LLAMA | _sizes(2048, 8192, 16),
    "llama-8b": LLAMA | _sizes(4096, 14336, 32, tied=False),
    "qwen3-0.6b": QWEN3 | _sizes(1024, 3072, 28) | {"num_attention_heads": 16},
    "qwen3-4b": QWEN3 | _sizes(2560, 9728, 36) | {"num_attention_heads": 32},
    # Four layers of Qwen3-30B-A3B, 2.6B weights. With its own vocabulary the head would outweigh so few layers.
    "moe": QWEN3
    | _sizes(2048, 6144, 4, tied=False)
    | {
        "model_type": "qwen3_moe",
        "vocab_size": 32768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "router_aux_loss_coef": 0.0,
    },
    # Qwen3.5-0.8B's proportions: three Gated DeltaNet layers to one of attention.
    "deltanet": _sizes(1024, 3584, 24)
    | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 6,
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
    # Half the layers of a model like Granite 4.0 H 1B: nine of Mamba-2 to one of attention.
    "mamba2": _sizes(1536, 4096, 20)
    | {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "layer_types": [*[LINEAR] * 5, FULL, *[LINEAR] * 4] * 2,
        **{"num_local_experts": 0, "shared_intermediate_size": 4096},
        **{"num_attention_heads": 12, "num_key_value_heads": 4, "attention_multiplier": 128**-0.5},
        **{"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128},
    },
}
# A rehearsal's models have none of these sizes larger.
TOY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 512,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "layer_types": [LINEAR, FULL],
    "shared_intermediate_size": 128,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16},
}


def config_of(model, toy):
    """Return the contents of a model's `config.json`."""
    config = CONFIGS[model] | {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return config | {name: size for name, size in TOY.items() if toy and name in config}


@dataclass(frozen=True)
class Workload:
    """What both treadle and the stock loop train. Rows are random tokens, all supervised."""

    model: str
    length: int  # of a row, or in GRPO of a prompt
    rows: int  # in a step, on one rank
    shortest: int | None = None  # if the lengths are drawn between this and `length`
    lora_rank: int | None = None  # on every linear layer
    generations: int = 0  # GRPO's completions of each prompt
    new_tokens: int = 0  # in each of them
    warm_up: int = 2  # steps that are left out of every rate
    timed: int = 3

    @property
    def steps(self):
        return self.warm_up + self.timed

    def toy(self):
        """Return the same kind of work at a size that a CPU does at once."""
        return replace(
            self,
            length=max(16, self.length // 512),
            rows=min(self.rows, 2),
            shortest=self.shortest and 4,
            generations=min(self.generations, 2),
            new_tokens=min(self.new_tokens, 4),
            warm_up=1,
            timed=1,
        )


DENSE_1B = Workload("llama-1b", 4096, rows=16)
SHORT_ROWS = Workload("llama-1b", 1024, rows=128, shortest=128, warm_up=3)
QWEN3_8K = Workload("qwen3-0.6b", 8192, rows=8)
LORA_16K = Workload("qwen3-4b", 16384, rows=2, lora_rank=16, warm_up=1, timed=2)
MOE = Workload("moe", 4096, rows=16)
GRPO = Workload("qwen3-0.6b", 128, rows=16, generations=8, new_tokens=256, warm_up=1, timed=2)
HYBRIDS = {model: Workload(model, 2048, rows=16, shortest=256, timed=2) for model in ("deltanet", "mamba2")}
HYBRID_GRPO = {model: replace(GRPO, model=model, rows=8, new_tokens=128, timed=1) for model in HYBRIDS}
FULL_8B = Workload("llama-8b", 4096, rows=4, warm_up=1, timed=2)
QLORA_128K = Workload("llama-8b", 131072, rows=1, lora_rank=16, warm_up=1, timed=1)
