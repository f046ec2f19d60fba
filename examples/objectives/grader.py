"""An objective with its own row format and its own head: it learns to grade a reply."""

import torch

import treadle


class Grader(treadle.Objective):
    """Regression on rows of `question`, `reply` and `grade`.

        loss = mean over rows of (prediction - grade)^2

    The prediction is the head's mean output over the reply's tokens.
    """

    def read_row(self, row):
        """Return the row in a format that treadle reads, and the numbers for `pack.values`."""
        messages = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["reply"]}]
        return {"messages": messages}, {"grade": row["grade"]}

    def build_head(self, hidden_size):
        head = torch.nn.Linear(hidden_size, 1)
        torch.nn.init.zeros_(head.weight)  # hidden states are large, so random weights would start far off
        return head

    def divisors(self, samples):
        return {"squared_error": len(samples)}

    def terms(self, pack, head):
        outputs = head.outputs.squeeze(1)  # [targets]
        predictions = pack.sums(outputs) / pack.sums(torch.ones_like(outputs))  # [samples]
        errors = predictions - pack.values["grade"]
        return {"squared_error": errors.square().sum(), "accuracy": treadle.Measure(errors.abs() < 0.5)}
