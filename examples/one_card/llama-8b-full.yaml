# Every weight of an 8B model on one 80 GB card. With fp32 weights and optimizer state it would take 16 bytes a weight;
# with these two settings it takes about 6. `optimizer: {name: muon}` fits too.
model: {name: meta-llama/Llama-3.1-8B-Instruct}
data: {train: train.jsonl, max_length: 8192}
optimizer: {lr: 1e-5, schedule: cosine, warmup: 0.03, bits: 8}
batch: {rows: 32}
train: {steps: 1000, weights: bf16}
output: {dir: ../../runs/llama-8b-full, save_every: 200}
