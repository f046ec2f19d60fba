"""The settings of distillation from a teacher."""

from typing import Any, Literal, Self

from pydantic import model_validator

from treadle.recipe.objectives.section import FrozenRole, ObjectiveSection, Reference
from treadle.recipe.sections.model import AnotherModel
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.sections.values import Count, Positive, Share


class DistillSettings(ObjectiveSection):
    name: Literal["distill"]
    """Learn a teacher's distribution over each token."""
    teacher: AnotherModel
    """A model with the same tokenizer: its name, or the keys of `model`."""
    beta: Share | None = None
    """0 is KL(teacher, student), 1 the reverse, and between them Jensen-Shannon. If absent 0, or 1 with `on_policy`."""
    temperature: Positive = 1
    """Divides both models' logits."""
    on_policy: bool = False
    """The rows are prompts, and the text is what the student samples."""
    num_generations: Count = 1
    """With `on_policy`: completions of each prompt."""
    max_completion_length: Count = 512
    """With `on_policy`: the most tokens in one."""

    # A teacher would have nothing to teach about a token that the run adds.
    frozen_role = FrozenRole("teacher", "student", gains_new_tokens=False)
    free_on_resume = ("teacher",)  # it may move: a resume compares its weights

    @property
    def reference_model(self) -> Reference:
        return self.teacher

    @property
    def sampling(self) -> RolloutSettings | None:
        if not self.on_policy:
            return None
        return RolloutSettings(
            temperature=self.temperature,
            num_generations=self.num_generations,
            max_completion_length=self.max_completion_length,
            max_staleness=0,
        )

    def miniature(self) -> dict[str, Any]:
        return {"max_completion_length": 8} if self.on_policy else {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        changed = self.changed("num_generations", "max_completion_length")
        if changed and not self.on_policy:
            raise ValueError(f"objective.{changed[0]} has no effect without objective.on_policy: true")
        return self
