# examples/vision/run.sh draws the pictures, and scores the model before and after training.
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct}
towers: {freeze: true}   # so each picture goes through them once, however many epochs there are
data: {train: train.jsonl, eval: eval.jsonl, columns: {images: image, user: question, assistant: answer}}
media:   # one tile of 256 pixels, in place of 17 of 512
  processor: {do_image_splitting: false, size: {longest_edge: 256}, max_image_size: {longest_edge: 256}, image_seq_len: 16}
optimizer: {lr: 1e-4, schedule: linear, warmup: 2}
batch: {rows: 8}
train: {epochs: 6}
eval: {generate: true, metrics: exact_match, max_tokens: 8}
output: {dir: ../../runs/vision}
