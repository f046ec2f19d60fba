# An 8B vision model on one machine with 8 GPUs. Rows name their pictures in a column `images`, or clips in `videos`.
model: {name: Qwen/Qwen3-VL-8B-Instruct}
towers: {freeze: vision}    # the projector and the language model train
data: {train: train.jsonl, max_length: 8192}
media: {max_pixels: 1048576, video_max_pixels: 131072, max_frames: 64}   # 1,024 tokens a picture, 4,096 a clip
optimizer: {lr: 1e-5, schedule: cosine, warmup: 0.03}
batch: {rows: 128}
train: {epochs: 1}
output: {dir: ../../runs/qwen3-vl-8b, save_every: 200}
