"""ms-swift: calls as messages of the role `tool_call`, and turns as `{human, assistant}`.

Its `loss` and `loss_scale` are among the weights in `parts.py`; `preference_rows.py` reads `rejected_response`.
"""

from treadle.data.messages.literals import structured
from treadle.data.messages.parts import first
from treadle.data.messages.vendors.turns import CONTINUES, without
from treadle.data.rows import TRANSFORM_ADVICE, BadRow, Row
from treadle.recipe.sections.values import listed


def row(given: Row) -> Row:
    if "objects" in given and any(tag in str(given.get("messages")) for tag in ("<bbox>", "<ref-object>")):
        raise BadRow(
            f"<bbox> and <ref-object> stand for its objects, which each model writes in its own way; {TRANSFORM_ADVICE}"
        )
    return given


def message(given: Row) -> list[Row]:
    role = first(given, "role", "from")
    if role is None and "human" in given and "assistant" in given:
        answer = without(given, "human", "assistant") | {"role": "assistant", "content": given["assistant"]}
        return [{"role": "user", "content": given["human"]}, answer]
    if role == "tool_call":
        calls = listed(structured(first(given, "content", "value"), "a tool_call"))
        return [without(given, "content", "value") | {"role": "assistant", "tool_calls": [*calls], CONTINUES: True}]
    return [given]
