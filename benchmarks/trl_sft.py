"""TRL's side of the reference job. Prints a line for each step, and then one of JSON."""

import argparse
import json
import tempfile

import datasets
from peft import LoraConfig
from transformers import logging
from trl import SFTConfig, SFTTrainer

from announce import Announce
from job import LORA, LR, ROWS


def settings(out, steps, micro_batch, bf16, rows, recompute=False):
    return SFTConfig(
        output_dir=out,
        use_cpu=True,
        bf16=bf16,
        max_steps=steps,
        max_length=None,
        learning_rate=LR,
        lr_scheduler_type="constant",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=rows // micro_batch,
        gradient_checkpointing=recompute,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )


def exchange(question, answer, system=None):
    prompt = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": answer}]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--recompute", action="store_true")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    logging.disable_progress_bar()

    with open(args.data, encoding="utf-8") as file:  # noqa: PTH123
        rows = [json.loads(line) for line in file]
    with tempfile.TemporaryDirectory() as out:
        config = settings(out, args.steps, args.micro_batch, args.precision == "bf16", args.rows, args.recompute)
        lora = LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules="all-linear") if args.lora else None
        data = datasets.Dataset.from_list([row if "input_ids" in row else exchange(**row) for row in rows])
        trainer = SFTTrainer(args.model, args=config, train_dataset=data, peft_config=lora, callbacks=[Announce()])
        trainer.train()
    lengths = [len(ids) for ids in trainer.train_dataset["input_ids"]]
    result = {
        "tokens": [sum(lengths[step * args.rows : (step + 1) * args.rows]) for step in range(args.steps)],
        "losses": [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
