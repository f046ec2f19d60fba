# LLaDA2.0-mini (16B, 256 experts) on 8 devices of 64 GB or more, with dFactory's optimizer settings.
# Try `treadle compare` on it first: it has never run on an accelerator.
model: {name: inclusionAI/LLaDA2.0-mini}
data: {train: train.jsonl, max_length: 2048}
objective:
  name: diffusion
  block_size: 32
  fill: block           # dFactory's objective is max_length, at many times the cost
  confidence_loss: 0    # 2 teaches it to accept more tokens in each pass
optimizer: {lr: 1e-5, schedule: cosine, warmup: 0.03, weight_decay: 0.1, clip: 1.0}
batch: {rows: 8}
train: {epochs: 1}
parallel: {shard: 8, expert: 8}
output: {dir: ../../runs/llada2-mini}
