# QLoRA of Qwen3-30B-A3B on one 24 GB card. The experts are quantised, and the adapters are on attention.
# To plan this recipe without the model, from the repository's root:
#   treadle plan examples/one_card/qwen3-30b-moe-qlora.yaml model.name=examples/cluster/configs/qwen3-30b-moe --gpu rtx4090
model: {name: Qwen/Qwen3-30B-A3B}
lora: {quantize: nf4}
data: {train: train.jsonl, max_length: 8192}
batch: {rows: 8}
train: {steps: 100}
output: {dir: ../../runs/qwen3-30b-moe-qlora, save_every: 20}
