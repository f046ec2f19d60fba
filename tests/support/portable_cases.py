"""Chats and prompting settings on which other programs' prompts are compared with treadle's."""

import importlib.util
import json
from dataclasses import dataclass, field
from pathlib import Path

from transformers import LlamaConfig

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompting import Prompting, Question
from treadle.data.messages.conversation import Conversation, read_messages
from treadle.data.rows import BadRow

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# Text that is syntax to Jinja, to Go or to a Modelfile.
AWKWARD = 'Say "{{ 6 * 7 }}", {% raw %} {# no #} {{ .Prompt }} it\'s C:\\new\\table %s\n\tcafé 🦙 "'
UNQUOTABLE = AWKWARD + '""\nPARAMETER stop "a"\r\n👩\u200d💻\xa0end'
# Text that would end a Modelfile's instruction and begin others, if it were quoted carelessly.
KEYWORDS = 'Be "brief"\nPARAMETER stop "a"\nFROM ./other.gguf\n# ""\nTEMPLATE {{ .System }}\\'
FORMAT = {"text": "Q {'a'} {other}: {instruction}\n{input}\nA:", "system": "[{system}]\n"}


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*ids, content="", **fields):
    arguments = {"city": 'Zürich <a> & "b", \\ {c: [d]}', "days": [1, 2.5, {"deep": None, "empty": {}}], "exact": True}
    function = {"name": "weather", "arguments": arguments}
    tool_calls = [{"id": each, "type": "function", "function": function} for each in ids]
    return says("assistant", content, tool_calls=tool_calls, **fields)


def result(call_id):
    return says("tool", ' {"sky": "<clear> é"}\n', tool_call_id=call_id, name="weather")


def tool(name, description, required, **properties):
    parameters = {"type": "object", "properties": properties, **required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


CITY = {"type": "string", "description": "A city, such as <Zürich> & co: {a}", "enum": ["a", "b"]}
DAYS = {"type": "array", "items": {"type": "number"}, "description": "Days."}
TOOLS = [
    tool("weather", "Looks at the sky.", {"required": ["city"]}, city=CITY, days=DAYS),
    tool("clock", "Tells the time.", {"required": []}),
    tool("dice", "Rolls.", {}, sides={"type": "integer", "description": "Sides."}),
]
SYSTEM = says("system", f" {AWKWARD}\n")
ASK = says("user", "What's 12 + 345?")
ANSWER = says("assistant", "\n It is 357. \n")
AGAIN = says("user", f"\n {AWKWARD} \n")
ROUND = [ASK, calls("call00001"), result("call00001")]
CHATS = {
    "question": ([ASK], None),
    "system": ([SYSTEM, AGAIN], None),
    "empty system": ([says("system", ""), ASK], None),
    "turns": ([ASK, ANSWER, AGAIN, says("assistant", "Done."), says("user", "Thanks.")], None),
    "system and turns": ([SYSTEM, ASK, ANSWER, AGAIN], None),
    "greeting": ([ANSWER, ASK], None),
    "system and greeting": ([SYSTEM, ANSWER, ASK], None),
    "reasoning": ([ASK, ANSWER | {"reasoning_content": "Add them."}, AGAIN], None),
    "think block": ([ASK, says("assistant", "<think>\nAdd them.\n</think>\n\n357"), AGAIN], None),
    "tools": ([ASK], TOOLS),
    "one tool and system": ([SYSTEM, ASK, ANSWER, AGAIN], TOOLS[:1]),
    "call": ([SYSTEM, *ROUND], TOOLS),
    "call, then turns": ([*ROUND, ANSWER, AGAIN], TOOLS),
    "question after a result": ([*ROUND, AGAIN], TOOLS),
    "two calls": (
        [ASK, calls("call00001", "call00002", content="Wait."), result("call00001"), result("call00002")],
        TOOLS,
    ),
    "reasoned call": ([*ROUND, calls("call00002", reasoning_content="Once more."), result("call00002")], TOOLS),
}


@dataclass(frozen=True)
class Settings:
    """What a run may set about its prompts."""

    prompting: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)

    def save(self, folder):
        Prompting(**self.prompting).write(folder)
        (folder / hub.TEMPLATE_ARGS).write_text(json.dumps(self.variables))


@dataclass(frozen=True)
class Oracle:
    """treadle's own prompts for a folder, as `treadle generate` builds them."""

    encoder: Encoder
    prompting: Prompting

    @classmethod
    def of(cls, folder, tokenizer=None):
        tokenizer = tokenizer or hub.read_tokenizer(folder, trust_remote_code=False)
        prompting = Prompting.read(folder) or Prompting()
        config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=None, max_position_embeddings=131072)
        options = {"weights_folder": folder, "trust_remote_code": False}
        return cls(Encoder.for_inference(tokenizer, folder, config, prompting, **options), prompting)

    def prompt(self, messages, tools=None, **variables):
        """Return the prompt's text and its tokens, or None if treadle refuses the chat."""
        conversation = Conversation(tuple(read_messages(messages, "messages")), tuple(tools or ()), variables)
        try:
            prompt = self.prompting.apply(Question(conversation))
            text = self.encoder.prompt_passage(prompt).text
            start = self.encoder.tokenizer.decode(self.encoder.start_ids) if isinstance(prompt, str) else ""
            return start + text, self.encoder.prompt_ids(prompt)
        except BadRow:
            return None
