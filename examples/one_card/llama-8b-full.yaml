# Every weight of an 8B model on one 80 GB card. With fp32 weights and optimizer state it would take 16 bytes a weight;
# with these two settings it takes about 6. Muon only just fits too: add `optimizer.name=muon optimizer.bits=32`.
# The model is gated. To plan this recipe without it, from the repository's root:
#   treadle plan examples/one_card/llama-8b-full.yaml model.name=examples/cluster/configs/llama-8b --gpu h100
model: {name: meta-llama/Llama-3.1-8B-Instruct}
data: {train: train.jsonl, max_length: 8192}
optimizer: {lr: 1e-5, schedule: cosine, warmup: 0.03, bits: 8}
batch: {rows: 32}
train: {steps: 1000, weights: bf16}
output: {dir: ../../runs/llama-8b-full, save_every: 200}
