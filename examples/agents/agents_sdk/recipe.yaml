# First: python examples/agents/agents_sdk/make_rows.py
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl, chat_template: ../../tools/template.jinja, max_length: 512}
objective: {name: grpo, agent: play.py:play, max_completion_length: 24, max_staleness: 0}
optimizer: {lr: 1e-5, schedule: constant, warmup: 0}
batch: {rows: 2}
train: {steps: 6}
output: {dir: ../../../runs/shop}
