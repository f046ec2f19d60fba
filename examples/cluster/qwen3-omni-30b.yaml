# A 30B mixture of experts that sees and hears, on 4 machines with 8 GPUs each. Its talker is not trained.
# Rows name their files in the columns `images`, `videos` and `audios`.
model: {name: Qwen/Qwen3-Omni-30B-A3B-Instruct}
towers: {freeze: [vision, audio]}
data: {train: train.jsonl, max_length: 8192}
media: {max_pixels: 1048576, video_max_pixels: 131072, max_frames: 64, max_seconds: 120}
optimizer: {lr: 1e-5, schedule: cosine, warmup: 0.03}
batch: {rows: 128}
train: {epochs: 1}
parallel: {shard: 32, expert: 8}
output: {dir: ../../runs/qwen3-omni-30b, save_every: 200}
