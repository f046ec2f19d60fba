"""How TRL's trainers tell `turns.py` that a step has ended."""

from transformers import TrainerCallback


class Announce(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print(f"step {state.global_step}", flush=True)
