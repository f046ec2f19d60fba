# Paths start from tests/data/samples. lora_alpha is left out on purpose: it must import as 8.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: all

dataset_dir: .
dataset: sample_alpaca, sample_sharegpt
template: smollm2
cutoff_len: 256
disable_shuffling: true

per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 3.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.25
num_train_epochs: 2.0

output_dir: outputs/llamafactory
logging_steps: 1
report_to: none
