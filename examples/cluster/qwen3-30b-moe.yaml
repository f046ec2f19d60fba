# A 30B mixture of experts on 4 machines with 8 GPUs each. Tokens travel to their experts within a machine.
model: {name: Qwen/Qwen3-30B-A3B}
data: {train: train.jsonl, max_length: 8192}
optimizer: {lr: 1e-5, schedule: cosine, warmup: 0.03}
batch: {rows: 256}
train: {epochs: 2}
parallel: {shard: 32, expert: 8}
output: {dir: ../../runs/qwen3-30b-moe, save_every: 200}
