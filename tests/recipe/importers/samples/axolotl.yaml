# Paths start from tests/data/samples. YAML 1.1 reads 3e-4 as a string; empty keys mean "not set".
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: lora
lora_r: 4
lora_alpha: 8
lora_target_linear: true
lora_model_dir:

chat_template: tokenizer_default
datasets:
  - path: messages.jsonl
    type: chat_template
  - path: sharegpt.json
    type: chat_template
    field_messages: conversations
    message_property_mappings: {role: from, content: value}
shuffle_merged_datasets: false
curriculum_sampling: true
sequence_len: 256
sample_packing: false

micro_batch_size: 2
gradient_accumulation_steps: 2
optimizer: adamw_torch
learning_rate: 3e-4
warmup_ratio: 0.25
num_epochs: 2
bf16: false

output_dir: outputs/axolotl
logging_steps: 1
wandb_project:
