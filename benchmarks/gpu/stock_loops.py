"""The rivals: plain transformers loops with fused AdamW, flash attention and Liger, each at its best micro-batch."""

import gc
import importlib.util
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpu import inputs
from gpu.machine import version_of
from gpu.reward import checksum
from treadle.parallel import devices

TIMED_STEPS = 2  # of each micro-batch, after one to warm up
ATTENTION_OPERATORS = ("flash", "cudnn_attention", "efficient_attention", "attention_math")


class StockModel:
    """A stock model with its optimizer. fp32 weights compute under bf16 autocast, as with `Trainer`'s `bf16=True`."""

    def __init__(self, bench, workload, bf16_weights, liger, liger_experts=True):
        self.device = torch.device(bench.device)
        self.autocasts = not bf16_weights or bool(workload.lora_rank)  # PEFT keeps its adapters in fp32
        # Without a mask, SDPA is one of torch's own flash kernels.
        attention = "flash_attention_2" if version_of("flash-attn") and not bench.rehearsal else "sdpa"
        model = AutoModelForCausalLM.from_pretrained(
            inputs.model_folder(bench, workload.model),
            dtype=torch.bfloat16,
            attn_implementation=attention,
            use_kernels=False,  # on CUDA, transformers would otherwise fetch kernels from the hub
        )
        model.to(self.device)
        if not bf16_weights:
            model.float()
        has_experts = hasattr(model.config, "num_experts")
        if liger and importlib.util.find_spec("liger_kernel") and not bench.rehearsal:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model, swiglu=liger_experts or not has_experts)
        self.had = {
            "weights": str(model.dtype).removeprefix("torch."),
            "attention": model.config._attn_implementation,
            "liger": model.forward.__module__.startswith("liger_kernel") and version_of("liger-kernel"),
        }
        if has_experts:
            self.had["experts"] = (
                "liger" if self.had["liger"] and liger_experts else model.config._experts_implementation
            )
        if workload.lora_rank:
            from peft import LoraConfig, get_peft_model

            adapter = LoraConfig(r=workload.lora_rank, lora_alpha=2 * workload.lora_rank, target_modules="all-linear")
            model = get_peft_model(model, adapter)
        self.model = model.train()
        self.trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=inputs.LR, weight_decay=0, fused=True)

    def update(self, batches, loss_of):
        """Take one optimizer step, and return its loss, its gradient's norm and its seconds."""
        began = time.perf_counter()
        total = 0
        for batch in batches:
            on_device = {name: values.to(self.device, non_blocking=True) for name, values in batch.items()}
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocasts):
                loss = loss_of(**on_device)
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.get_device_module(self.device).synchronize()
        return {"loss": total.item(), "grad_norm": norm.item(), "seconds": time.perf_counter() - began}

    def note_attention(self):
        """Record which attention operators a short pass really calls."""
        tokens = torch.ones(1, 256, dtype=torch.int64, device=self.device)
        with (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler,
            torch.autocast(self.device.type, torch.bfloat16),
        ):
            self.model(input_ids=tokens, use_cache=False, logits_to_keep=1)
        names = {event.key for event in profiler.key_averages()}
        self.had["attention_operators"] = sorted(
            name for name in names if any(word in name.lower() for word in ATTENTION_OPERATORS)
        )

    def forget_attempt(self):
        """Free what a step has left, and count the peak from here."""
        self.optimizer.zero_grad()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    @property
    def peak_gib(self):
        return round(devices.peak_memory_mb(self.device) / 1024, 2)


def supervised(bench, workload, micro_batches, bf16_weights=False, liger=True, liger_experts=True):
    """Try each micro-batch until memory runs out. If even the first does, try them with activation checkpointing."""
    stock = StockModel(bench, workload, bf16_weights, liger, liger_experts)
    stock.note_attention()
    steps = inputs.token_steps(bench, workload, 1 + min(TIMED_STEPS, workload.timed))
    trials = []
    for checkpointing in (False, True):
        if checkpointing:
            stock.model.gradient_checkpointing_enable({"use_reentrant": False})
        for micro_batch in micro_batches:
            trial = {"micro_batch": micro_batch, "checkpointing": checkpointing}
            trials.append(trial | _attempt(stock, _supervised_steps, steps, micro_batch))
            _report_best(bench, stock, trials)
            if "error" in trials[-1]:
                break
        if any("error" not in trial for trial in trials):
            return
    raise torch.OutOfMemoryError("It ran out of memory at every micro-batch")


def _supervised_steps(stock, steps, micro_batch):
    history = []
    for rows in steps:
        targets = sum(len(row) - 1 for row in rows)

        def loss_of(targets=targets, **batch):
            return stock.model(**batch, use_cache=False, num_items_in_batch=targets).loss

        history.append(stock.update(_padded_batches(rows, micro_batch), loss_of) | {"tokens": sum(map(len, rows))})
    return history


def _padded_batches(rows, size):
    """Return micro-batches of rows of like length. Padding on the right needs no mask, so SDPA stays on flash."""
    rows = sorted(rows, key=len)
    batches = []
    for start in range(0, len(rows), size):
        tensors = [torch.tensor(row) for row in rows[start : start + size]]
        input_ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=0)
        labels = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-100)
        batches.append({"input_ids": input_ids, "labels": labels})
    return batches


def grpo(bench, workload, micro_batches, liger=True):
    """Sample each step in one call of `generate`, and add its time to that of the update at each micro-batch."""
    stock = StockModel(bench, workload, bf16_weights=True, liger=liger)
    stock.note_attention()
    tokenizer = AutoTokenizer.from_pretrained(inputs.model_folder(bench, workload.model))
    rollouts = [_sample(stock, tokenizer, rows, workload) for rows in inputs.token_steps(bench, workload, 2)]
    trials = []
    for micro_batch in micro_batches:
        trial = {"micro_batch": micro_batch, "generate_seconds": rollouts[-1]["seconds"]}
        trials.append(trial | _attempt(stock, _grpo_steps, rollouts, micro_batch, workload.length))
        _report_best(bench, stock, trials)
    if all("error" in trial for trial in trials):
        raise torch.OutOfMemoryError("It ran out of memory at every micro-batch")


def _sample(stock, tokenizer, prompts, workload):
    """Return a step's whole sequences with their advantages, and the seconds that those took."""
    began = time.perf_counter()
    prompts = torch.tensor(prompts, device=stock.device).repeat_interleave(workload.generations, 0)
    stock.model.eval()
    sequences = stock.model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        top_k=0,
        max_new_tokens=workload.new_tokens,
    )
    stock.model.train()
    completions = tokenizer.batch_decode(sequences[:, workload.length :])
    rewards = torch.tensor(checksum(completions)).view(-1, workload.generations)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return {"sequences": sequences, "advantages": advantages.flatten(), "seconds": time.perf_counter() - began}


def _grpo_steps(stock, rollouts, micro_batch, prompt_length):
    history = []
    for rollout in rollouts:
        completion_tokens = rollout["sequences"][:, prompt_length:].numel()

        def loss_of(sequences, advantages, count=completion_tokens):
            targets = sequences[:, prompt_length:]
            logits = stock.model(input_ids=sequences, use_cache=False, logits_to_keep=targets.shape[1] + 1).logits
            log_probs = logits[:, :-1].log_softmax(-1).gather(-1, targets[..., None]).squeeze(-1).float()
            return -((log_probs - log_probs.detach()).exp() * advantages[:, None]).sum() / count

        pairs = zip(rollout["sequences"].split(micro_batch), rollout["advantages"].split(micro_batch), strict=True)
        step = stock.update([{"sequences": one, "advantages": other} for one, other in pairs], loss_of)
        history.append(step | {"seconds": step["seconds"] + rollout["seconds"], "tokens": rollout["sequences"].numel()})
    return history


def _attempt(stock, take_steps, *arguments):
    """Return the results of a few steps, of which the first is left out of the rate, or else their `error`."""
    stock.forget_attempt()
    try:
        history = take_steps(stock, *arguments)
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}
    rate = statistics.median(step["tokens"] / step["seconds"] for step in history[1:])
    return {"tokens_per_second": round(rate, 1), "peak_gib": stock.peak_gib, "steps": history}


def _report_best(bench, stock, trials):
    best = max(trials, key=lambda trial: trial.get("tokens_per_second", 0))
    found = {} if "error" in best else {name: value for name, value in best.items() if name != "steps"}
    bench.report(had=stock.had, trials=trials, **found)
