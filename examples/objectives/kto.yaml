# First: python examples/objectives/make_rows.py
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: labelled-train.jsonl, eval: labelled-eval.jsonl}
objective: {name: kto, beta: 0.1}
optimizer: {lr: 1e-5}  # for a run of a few steps; on real data, leave it at the default
train: {eval_every: 4}
output: {dir: ../../runs/kto}
