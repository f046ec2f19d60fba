"""`eval.generate`: answering the held-out prompts, and scoring the answers."""

import itertools
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from treadle.data.formats.prompt_rows import Prompt
from treadle.data.messages.conversation import Message
from treadle.data.sample import GOOD, Sample
from treadle.reporting.display import Display
from treadle.rl.episodes.episode import Episode, logged_message, seed_of
from treadle.rl.episodes.turns import Context, Turn
from treadle.rl.metrics import describe_scores
from treadle.rl.rewards.scoring import Rewards
from treadle.runs.folder import Metrics
from treadle.runtime import event_loop
from treadle.sampling.sampler import Completion, Request, SamplingParams
from treadle.training.evaluation.text_metrics import METRICS
from treadle.training.policy import Policy
from treadle.training.policy_sampler import PolicySampler

SCORER_BATCH = 16  # answers in one call of the scorers


@dataclass(frozen=True)
class _Example:
    """A held-out row, cut before its last answer."""

    ids: list[int]
    label: str  # that answer
    prompt: Prompt  # as the scorers get it


class Predictor:
    """Generates an answer to each held-out prompt, and measures the answers. All ranks make it and call it."""

    def __init__(self, policy: Policy, display: Display, stack: ExitStack) -> None:
        policy.memory_plan.check_sampler()
        self.policy = policy
        self.settings = policy.recipe.eval
        self.encoder = policy.inputs.data.encoder
        self.display = display
        self.examples = self._examples()
        self.latest: list[dict[str, str]] = []  # the last evaluation's prompt, predict and label; on rank 0 only
        self.sampler = PolicySampler(policy)
        self.scorers = policy.mesh.on_all_ranks(lambda: self._start_scorers(stack))

    def __call__(self, step: int) -> Metrics:
        """Return the metrics of the answers after `step` optimizer steps."""
        seed = seed_of(self.policy.recipe.train.seed, "eval")
        params = SamplingParams(temperature=self.settings.temperature, threshold=self.settings.threshold)
        requests = [
            Request(
                example.ids,
                max_tokens=self.sampler.room_after(example.ids, self.settings.max_tokens),
                seed=seed + index,
                params=params,
                stop_ids=self.encoder.stop_ids,
                media=example.prompt.media,
            )
            for index, example in enumerate(self.examples)
        ]
        answers = [completion for (completion,) in self.sampler.complete(requests)]
        return self.policy.mesh.on_rank0(lambda: self._measure(answers, step))

    def _examples(self) -> list[_Example]:
        """Return the rows to answer: of a preference pair only the first, and none that is labelled as bad."""
        held_out = self.policy.inputs.data.held_out
        assert held_out
        rows = list(zip(held_out.samples, held_out.prompts, strict=True))[:: self.policy.packer.samples_in_row]
        good = [(sample, prompt) for sample, prompt in rows if sample.values.get(GOOD, 1)]
        return [self._example(sample, prompt) for sample, prompt in good[: self.settings.rows]]

    def _example(self, sample: Sample, prompt: Prompt) -> _Example:
        response = sample.tokens[sample.response].tolist()
        before_stop = itertools.takewhile(lambda token: token not in self.encoder.stop_ids, response)
        label = self.encoder.reasoning.decode(list(before_stop))
        ids = sample.tokens[: sample.response.start].tolist()
        return _Example(ids, label, replace(prompt, row={"label": label, **prompt.row}))

    def _start_scorers(self, stack: ExitStack) -> Rewards | None:
        if not self.settings.scorers or self.policy.mesh.rank:
            return None
        prompts = [example.prompt for example in self.examples]
        return stack.enter_context(closing(Rewards(self.settings.scorers, prompts, key="eval.scorers")))

    def _measure(self, answers: list[Completion], step: int) -> Metrics:
        texts = [self.encoder.reasoning.decode(answer.before_stop) for answer in answers]
        self.latest = [
            {"prompt": self.encoder.tokenizer.decode(example.ids), "predict": text, "label": example.label}
            for example, text in zip(self.examples, texts, strict=True)
        ]
        for line in self.latest[: self.settings.show]:
            self.display.say(f"  ...{line['prompt'][-80:]}")
            self.display.say(f"  answer: {line['predict'][:300]}")
            self.display.say(f"  label:  {line['label'][:300]}")

        scores = defaultdict(list)
        for line, metric in itertools.product(self.latest, self.settings.metrics):
            for name, value in METRICS[metric](line["predict"], line["label"]).items():
                scores[name].append(round(value, 4))
        metrics = {f"eval/{name}": sum(values) / len(values) for name, values in scores.items()}
        if self.scorers and answers:
            episodes = list(map(self._episode, self.examples, answers, texts))
            metrics |= describe_scores(self.scorers.names, self._score(self.scorers, episodes, step))
        return metrics

    def _episode(self, example: _Example, answer: Completion, text: str) -> Episode:
        tokens = answer.before_stop if self.sampler.blocks else answer.tokens  # in diffusion, stop tokens are padding
        prefill = self.encoder.reasoning.prefill(example.ids)
        turn = Turn(Context(None, example.ids), replace(answer, tokens=tokens), Message("assistant", text))
        return Episode(example.prompt, [turn], [logged_message("assistant", text)], prefill=prefill)

    def _score(self, scorers: Rewards, episodes: list[Episode], step: int) -> np.ndarray:
        """Return the scorers' values, [answers, scorers]."""
        parts = []
        for start in range(0, len(episodes), SCORER_BATCH):
            scoring = scorers.score(episodes[start : start + SCORER_BATCH], step, self.policy.inputs.total)
            parts.append(event_loop.submit(scoring).result())
        if errors := [error for part in parts for error in part.errors]:
            self.display.tell(f"{errors[0]}\n{len(errors)} such answers count as unscored.")
        return np.concatenate([part.rewards for part in parts])
