# First: python examples/objectives/make_rows.py
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: answers-train.jsonl, eval: answers-eval.jsonl}
objective: {name: sft}
optimizer: {lr: 3e-4}
lora: {rank: 16, quantize: nf4}
eval: {generate: true, max_tokens: 12, best: exact_match, patience: 2}
train: {eval_every: 4}
output: {dir: ../../runs/qlora}
