# QLoRA of an 8B model on samples of 128k tokens, on one 24 GB card in a machine with 64 GiB of host memory.
# `auto` picks tiled recomputation and offloads the activations. A model with a shorter context needs `model.config` too.
# The model is gated. To plan this recipe without it, from the repository's root:
#   treadle plan examples/one_card/llama-8b-qlora-128k.yaml model.name=examples/cluster/configs/llama-8b --gpu rtx4090
model: {name: meta-llama/Llama-3.1-8B-Instruct}
lora: {quantize: nf4}
data: {train: train.jsonl, max_length: 131072}
batch: {rows: 4}
train: {steps: 100}
output: {dir: ../../runs/llama-8b-qlora-128k, save_every: 20}
