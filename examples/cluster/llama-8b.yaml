# An 8B model on one machine with 8 GPUs. With no `parallel` section, it is sharded over all of them.
model: {name: meta-llama/Llama-3.1-8B-Instruct}
data: {train: train.jsonl, max_length: 8192}
optimizer: {lr: 1e-5, schedule: cosine, warmup: 0.03}
batch: {rows: 128}
train: {epochs: 2}
output: {dir: ../../runs/llama-8b, save_every: 200}
