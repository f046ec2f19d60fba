"""What an objective declares. Other layers read these declarations, and never ask which objective is running."""

import unicodedata
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from treadle.recipe.sections.all_sections import RecipeSections
from treadle.recipe.sections.model import AnotherModel, ModelSettings
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.sections.values import Rows, Section

Reference = Literal["start", "base"] | ModelSettings


@dataclass(frozen=True)
class FrozenRole:
    """What the frozen model is to the trained one."""

    key: str  # the key beside `objective.name` that names it
    trained_name: str  # what messages call the trained model
    gains_new_tokens: bool  # it gets the tokens that the run adds, as the trained model does


REFERENCE = FrozenRole("reference", "policy", gains_new_tokens=True)


class ObjectiveSection(Section):
    """The base of each objective's settings. The defaults are those of supervised tuning."""

    name: str  # declared here so that it is written first

    frozen_role: ClassVar[FrozenRole] = REFERENCE
    free_on_resume: ClassVar[tuple[str, ...]] = ()  # its keys that may change in the middle of a run
    autoregressive: ClassVar[bool] = True  # stock transformers can generate from the trained model

    @property
    def reads(self) -> Rows:
        """The kind of rows that it trains on."""
        return "prompts" if self.sampling else "answers"

    @property
    def samples_in_row(self) -> int:
        """How many samples must meet in one pack."""
        return 2 if self.reads == "pairs" else 1

    @property
    def sampling(self) -> RolloutSettings | None:
        """How the model's own samples are made, or None if the objective trains on the rows as they are."""
        return None

    @property
    def eval_generations(self) -> int | None:
        """The completions of each held-out prompt, or None if the recipe cannot choose their number."""
        return None

    @property
    def code(self) -> list[tuple[str, str]]:
        """The import paths of the user's code that it runs, each after its key."""
        return []

    @property
    def reference_model(self) -> Reference | None:
        """The frozen model that the loss compares with: `start`, `base`, another model, or None if there is none."""
        return None

    @property
    def reference_key(self) -> str:
        """The recipe's dotted key for `reference_model`."""
        return f"objective.{self.frozen_role.key}"

    @property
    def caches_reference(self) -> bool:
        """Whether the frozen model scores all the run's rows before the first step."""
        return False

    @property
    def is_cross_entropy(self) -> bool:
        """Whether the main term is plain cross-entropy, which the head computes in less memory."""
        return False

    def check(self, recipe: RecipeSections) -> None:
        """Raise a ValueError that names the keys, if another section conflicts with this objective."""

    def miniature(self) -> dict[str, Any]:
        """Return the keys that `treadle verify` replaces, so that two steps take seconds."""
        return {}


class ReferenceSettings(ObjectiveSection):
    """The base of the objectives that compare the policy with a frozen reference model."""

    reference: Annotated[Literal["start", "base"] | AnotherModel, Field(union_mode="left_to_right")] = "start"
    """The frozen reference model. `start` is the model as this run begins, with any `lora.init` adapter; `base` is
    without that adapter. Or another model with the same tokenizer: its name, or the keys of `model`."""

    @field_validator("reference", mode="before")
    @classmethod
    def _not_misspelt(cls, value: Any) -> Any:
        """Refuse `Base` or `start.`, which would otherwise pass for a model's name."""
        if not isinstance(value, str):
            return value
        word = unicodedata.normalize("NFKC", value).lower().strip().rstrip(".,;")
        if word in ("start", "base") and word != value:
            raise ValueError(f"write {word}, not {value!r}; a folder of that name is ./{value}")
        return value

    @property
    def reference_model(self) -> Reference | None:
        return self.reference
