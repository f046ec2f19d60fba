"""Answering the held-out prompts, and scoring the answers. Rank 0 does it, with the weights gathered from all."""

import itertools
from collections import defaultdict, deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from treadle.data.formats.prompt_rows import Prompt
from treadle.data.sample import GOOD, Sample
from treadle.recipe.sections.rl import SamplingSettings
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.rl.metrics import describe_scores
from treadle.rl.rewards.scoring import Rewards
from treadle.rl.rollouts import Episode, seed_of
from treadle.runs.folder import Metrics
from treadle.runtime import event_loop
from treadle.sampling.builtin import BuiltinSampler, SamplerConfig
from treadle.sampling.engine.block_decoder import BlockConfig, BlockDecoder
from treadle.sampling.sampler import Request
from treadle.sampling.weight_gather import WeightGatherer
from treadle.training.evaluation.text_metrics import METRICS
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.policy import Policy


@dataclass(frozen=True)
class _Question:
    ids: list[int]
    room: int  # for the answer
    label: str
    prompt: Prompt  # as the scorers get it


class Predictor:
    """The sampler's copy of the model exists only during an evaluation."""

    def __init__(
        self, recipe: Recipe, inputs: RunInputs, policy: Policy, display: Display, memory: int, stack: ExitStack
    ) -> None:
        self.recipe = recipe
        self.inputs = inputs
        self.policy = policy
        self.display = display
        data = inputs.data
        settings = recipe.eval
        self.mesh = policy.model.mesh
        assert data.held_out
        rows = list(zip(data.held_out.samples, data.held_out.prompts, strict=True))[:: policy.packer.together]
        rows = [(sample, prompt) for sample, prompt in rows if sample.values.get(GOOD, 1)][: settings.rows]
        self.questions = [self._question(*row) for row in rows]
        self.latest: list[dict[str, str]] = []  # the last evaluation's prompt, predict and label; on rank 0 only

        length = max((len(question.ids) + question.room for question in self.questions), default=1)
        dtype = policy.model.network.dtype
        sampling = SamplingSettings.model_construct(temperature=settings.temperature)
        slots = min(len(rows) or 1, 64, policy.traits.slots_in(memory, length, dtype))
        self.order = SamplerConfig(
            recipe, sampling, data.encoder.stop_ids, slots, length, dtype, data.encoder.new_tokens
        )
        self.weights = WeightGatherer(policy.changing, self.mesh, dtype, recipe.sampler.chunk_mb * 2**20)

        def start() -> Rewards:
            prompts = [q.prompt for q in self.questions]
            return stack.enter_context(closing(Rewards(settings.scorers, prompts, key="eval.scorers")))

        self.scorers = self.mesh.on_all_ranks(lambda: start() if settings.scorers and self.mesh.rank == 0 else None)

    def _question(self, sample: Sample, prompt: Prompt) -> "_Question":
        encoder = self.inputs.data.encoder
        noise = self.inputs.data.noise
        response = sample.response
        limit = encoder.positions or 2**62
        if noise:
            size = noise.settings.block_size
            limit = limit - limit % size if size else noise.max_length
        label = self._text(sample.tokens[response].tolist())
        room = max(1, min(self.recipe.eval.max_tokens, limit - response.start))
        return _Question(
            sample.tokens[: response.start].tolist(), room, label, replace(prompt, row={"label": label, **prompt.row})
        )

    def _text(self, tokens: list[int]) -> str:
        """Up to the first stop."""
        encoder = self.inputs.data.encoder
        said = list(itertools.takewhile(lambda token: token not in encoder.stop_ids, tokens))
        return encoder.reasoning.decode(said)

    def __call__(self, done: int) -> Metrics:
        """All ranks call it."""
        if self.mesh.rank:
            deque(self.weights.chunks(), 0)
        return self.mesh.on_rank0(lambda: self._scored(self._answers(), done))

    def _answers(self) -> list[list[int]]:
        order = self.order
        noise = self.inputs.data.noise
        seed = seed_of(self.recipe.train.seed, "eval")
        prompts = [q.ids for q in self.questions]
        limits = [q.room for q in self.questions]
        frozen = self.policy.frozen_wholes()
        with closing(
            BuiltinSampler(
                order, self.inputs.model, self.policy.traits, self.mesh.device, frozen, self.inputs.data.loader
            )
        ) as sampler:
            sampler.load(self.weights.chunks(), 0)
            if noise:
                blocks = BlockConfig(noise.mask, noise.settings.block_size, noise.settings.shift)
                decoder = BlockDecoder(
                    sampler.model, order.dtype, blocks, order.stops, order.settings, self.recipe.eval.threshold
                )
                parts = [slice(start, start + order.slots) for start in range(0, len(prompts), order.slots)]
                return [
                    row.answer or [] for at in parts for row in decoder.decode(prompts[at], limits[at], seed + at.start)
                ]
            asked = enumerate(zip(prompts, limits, strict=True))
            futures = [
                sampler.submit(Request(ids, limit, seed + index, media=self.questions[index].prompt.media))
                for index, (ids, limit) in asked
            ]
            while sampler.work():
                pass
            return [future.result()[0].tokens for future in futures]

    def _scored(self, answers: list[list[int]], done: int) -> Metrics:
        tokenizer = self.inputs.data.encoder.tokenizer
        scores = defaultdict(list)
        lines = [
            {"prompt": tokenizer.decode(question.ids), "predict": self._text(answer), "label": question.label}
            for question, answer in zip(self.questions, answers, strict=True)
        ]
        self.latest = lines
        for line in lines[: self.recipe.eval.show]:
            self.display.say(f"  ...{line['prompt'][-80:]}")
            self.display.say(f"  answer: {line['predict'][:300]}")
            self.display.say(f"  label:  {line['label'][:300]}")
        for line, metric in ((line, metric) for line in lines for metric in self.recipe.eval.metrics):
            for name, value in METRICS[metric](line["predict"], line["label"]).items():
                scores[name].append(round(value, 4))
        found = {f"eval/{name}": sum(values) / len(values) for name, values in scores.items()}
        if self.scorers and lines:
            episodes = [
                self._episode(question, answer, line["predict"])
                for question, answer, line in zip(self.questions, answers, lines, strict=True)
            ]
            values = event_loop.submit(self._by_scorers(self.scorers, episodes, done)).result()
            found |= describe_scores(self.scorers.names, values)
        return found

    def _episode(self, question: _Question, answer: list[int], text: str) -> Episode:
        prefill = self.inputs.data.encoder.reasoning.prefill(question.ids)
        messages = [{"role": "assistant", "content": text}]
        return Episode(question.prompt, question.ids, answer, messages=messages, prefill=prefill)

    async def _by_scorers(self, scorers: Rewards, episodes: list[Episode], done: int) -> np.ndarray:
        parts = [
            await scorers.score(episodes[at : at + 16], done, self.inputs.total) for at in range(0, len(episodes), 16)
        ]
        if errors := [error for part in parts for error in part.errors]:
            self.display.tell(f"{errors[0]}\n{len(errors)} such answers count as unscored.")
        return np.concatenate([part.rewards for part in parts])
