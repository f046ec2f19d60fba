"""Muon's step on a model's real shapes, sharded by FSDP2. Run it alone, or under torchrun on CPUs or GPUs."""

import argparse
import contextlib
import copy
import ctypes
import os
import re
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlamaModel

import treadle
from treadle.optim.muon.iteration import SCHEDULES, NewtonSchulz
from treadle.parallel import devices
from treadle.parallel.launch.cluster import on_loopback

# Layers, width, the MLP's width, heads and key-value heads. The vocabulary is left out, since it is AdamW's.
MODELS = {"smollm2": (30, 576, 1536, 9, 3), "1b": (16, 2048, 8192, 32, 8), "8b": (32, 4096, 14336, 32, 8)}
LR, MOMENTUM, DECAY, THRESHOLD = 0.02, 0.95, 0.1, 100
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def say(text):
    if RANK == 0:
        print(text, flush=True)


def largest(value, device):
    tensor = torch.tensor(float(value), dtype=torch.float64, device=device)
    if WORLD > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def build(args, device, sharded):
    layers, width, inner, heads, key_heads = MODELS[args.model]
    sizes = {"num_hidden_layers": args.layers or layers, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    with torch.device("meta"):
        model = LlamaModel(LlamaConfig(vocab_size=WORLD * 8, hidden_size=width, intermediate_size=inner, **sizes))
    if sharded:
        fully_shard(model, mesh=init_device_mesh(device.type, (WORLD,)))
    model.to_empty(device=device)
    generator = torch.Generator(device).manual_seed(0)
    for weight in model.parameters():
        start, weight.grad = (like(weight, torch.randn(weight.shape, generator=generator, device=device)) for _ in "wg")
        weight.detach().copy_(0.02 * start)
    return model


def like(weight, whole):
    if not isinstance(weight, DTensor):
        return whole
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).clone()


def matrices(model):
    return [weight for weight in model.layers.parameters() if weight.ndim == 2]


def plain_orth(x):
    x = x / (x.norm(dtype=torch.float32) + 1e-7)
    for a, b, c in SCHEDULES["tuned"][0]:
        square = x @ x.T
        x = torch.addmm(x, torch.addmm(square, square, square, beta=b, alpha=c), x, beta=a)
    return x


def baseline(model, dtype, orth):
    """One matrix at a time. Sharded, every rank gathers each one and does all the work."""
    buffers = {weight: torch.zeros_like(weight) for weight in matrices(model)}

    @torch.no_grad()
    def step():
        for weight, buffer in buffers.items():
            x = weight.grad.add(buffer.mul_(MOMENTUM).add_(weight.grad), alpha=MOMENTUM).to(dtype)
            x = x.full_tensor() if isinstance(x, DTensor) else x
            update = orth(x.T).T if x.shape[0] > x.shape[1] else orth(x)
            weight.mul_(1 - LR * DECAY).add_(like(weight, update), alpha=-LR * 0.2 * max(x.shape) ** 0.5)

    return step


def verify(args, model, options, device):
    """One step with QK-clip, against the sequential step with full matmuls and no Gram iteration."""
    whole = build(args, device, sharded=False)
    start = copy.deepcopy(whole.state_dict())
    heads = len(model.layers), model.config.num_attention_heads
    logits = 2 * THRESHOLD * torch.rand(heads, generator=torch.Generator().manual_seed(0))
    ours = treadle.Muon(model, qk_clip=THRESHOLD, **options)
    ours.step(max_logits=logits)
    treadle.Muon(whole, LR, qk_clip=THRESHOLD, dtype=options["dtype"], gram=False, kernel="reference").step(
        max_logits=logits
    )
    worst, limit = 0, 0.03 if options["dtype"] == torch.bfloat16 else 1e-4
    for (name, expected), found in zip(whole.state_dict().items(), model.state_dict().values(), strict=True):
        found = found.full_tensor() if isinstance(found, DTensor) else found
        worst = max(worst, ((found - expected).norm() / (expected - start[name]).norm()).nan_to_num(1).item())
    say(f"Against the sequential step, with {ours.clipped_heads} heads clipped: updates differ by {worst:.1e}")
    if worst > limit:
        raise SystemExit(f"That is over {limit:g}")


def measured(step, device):
    """Seconds, and the peak memory above the resting level in MB, each of the worst rank."""

    def resident(kind):
        return int(re.findall(kind + r":\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    resting = torch.cuda.memory_allocated() if on_gpu else resident("VmRSS")
    largest(0, device)  # all start together
    began = time.perf_counter()
    step()
    torch.get_device_module(device).synchronize()
    seconds, peak = time.perf_counter() - began, torch.cuda.max_memory_allocated() if on_gpu else resident("VmHWM")
    return largest(seconds, device), largest(peak - resting, device) / 2**20


def measure(args, model, options, device):
    dtype, layers = options["dtype"], len(model.layers)
    steps = {"treadle": (treadle.Muon(model, **options).step, 1)}
    if WORLD > 1 and not args.skip_rivals:  # with treadle's own iteration, so that only the sharing of work is compared
        iteration = NewtonSchulz.of("tuned", dtype, device)
        steps["all-gather"] = baseline(model, dtype, lambda x: iteration(x.contiguous()[None])[0]), 1
    elif not args.skip_rivals:
        steps["treadle, full matmuls"] = treadle.Muon(model, **options, kernel="reference").step, 1
        steps["plain iteration"] = baseline(model, dtype, plain_orth), 1
        # It has only bf16, which takes many minutes on a processor without the instructions.
        times = 1 if devices.compute_dtype("auto", device) == torch.bfloat16 else layers
        theirs = torch.optim.Muon(matrices(model)[: 7 * layers // times], LR, adjust_lr_fn="match_rms_adamw")
        steps["torch.optim.Muon" + (f", 1 layer x {times}" if times > 1 else "")] = theirs.step, times
    # They take turns, so that a drift in the machine's speed falls on all. The first round warms up.
    rounds = [{name: measured(step, device) for name, (step, _) in steps.items()} for _ in range(1 + args.steps)][1:]
    seconds = {name: times * statistics.median(r[name][0] for r in rounds) for name, (_, times) in steps.items()}
    for name, taken in seconds.items():
        memory, ratio = max(r[name][1] for r in rounds), taken / seconds["treadle"]
        say(f"{name:32}{1000 * taken:11,.1f} ms{ratio:8.2f} times treadle's{memory:9,.0f} MB above rest")

    if WORLD > 1:
        with FlopCounterMode(display=False) as counter:  # it cannot see into Triton's kernel
            treadle.Muon(model, **options, kernel="reference").step()
        dist.all_reduce(total := torch.tensor(float(counter.get_total_flops()), dtype=torch.float64, device=device))
        share = largest(counter.get_total_flops(), device) / total
        say(f"The busiest rank does {share * WORLD:.3f}/{WORLD} of the FLOPs")
    if args.do_profile:
        with torch.profiler.profile() as profile:
            measured(steps["treadle"][0], device)
        profile.export_chrome_trace(f"muon-trace-{RANK}.json")
        say("Each rank wrote muon-trace-RANK.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--dtype", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--chunk-size", type=int)
    parser.add_argument("--warmup-step", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one to warm up")
    parser.add_argument("--measure-perf", action="store_true", help="time the step and its rivals")
    parser.add_argument("--do-profile", action="store_true", help="also write a trace")
    parser.add_argument("--skip-verify", action="store_true", help="leave out the sequential step, to save memory")
    parser.add_argument("--skip-rivals", action="store_true", help="time only treadle")
    args = parser.parse_args()
    if args.do_profile and not args.measure_perf:
        parser.error("--do-profile needs --measure-perf")

    device = devices.claim(devices.kind_of(args.device), int(os.environ.get("LOCAL_RANK", 0)))
    dtype = devices.compute_dtype(args.dtype, device)
    options = {"lr": LR, "dtype": dtype, "chunk_size": args.chunk_size, "warmup_step": args.warmup_step}
    with contextlib.ExitStack() as stack:
        if WORLD > 1:
            os.environ.update(on_loopback() if os.environ.get("LOCAL_WORLD_SIZE") == str(WORLD) else {})
            dist.init_process_group(devices.BACKENDS[device.type])
            stack.callback(dist.destroy_process_group)
        model = build(args, device, sharded=WORLD > 1)
        say(f"{WORLD} x {devices.describe(device)}; {dtype}; {args.model}, {len(model.layers)} layers")
        if args.skip_verify:
            say("Nothing was verified")
        else:
            verify(args, model, options, device)
        if args.measure_perf:
            measure(args, model, options, device)


if __name__ == "__main__":
    main()
