# LoRA of gpt-oss-20b on one 24 GB card, with adapters on attention and on every expert.
# The experts stay in MXFP4, as the official files have them, so it needs no lora.quantize.
# To plan this recipe without the model, from the repository's root:
#   treadle plan examples/one_card/gpt-oss-20b-lora.yaml model.name=examples/cluster/configs/gpt-oss-20b --gpu rtx4090
model: {name: openai/gpt-oss-20b}
lora: {targets: [all-linear, experts]}
data: {train: train.jsonl, max_length: 8192}
batch: {rows: 8}
train: {steps: 100}
output: {dir: ../../runs/gpt-oss-20b-lora, save_every: 20}
