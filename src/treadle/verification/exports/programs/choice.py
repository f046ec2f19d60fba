"""Which program checks an export, and how it is started or reached."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from treadle.data.chat.encoder import Encoder
from treadle.recipe.sections.addresses import ADDRESS
from treadle.runtime.errors import InputError
from treadle.runtime.file_names import MODELFILE
from treadle.serving.options import API_KEY_VARIABLE
from treadle.verification.exports.export import Export
from treadle.verification.exports.programs import servers
from treadle.verification.exports.programs.connection import Connection, ProgramFailed, Refused
from treadle.verification.exports.programs.llama_cpp import LlamaCpp
from treadle.verification.exports.programs.ollama import Ollama
from treadle.verification.exports.programs.openai_api import OpenAiServer
from treadle.verification.exports.programs.program import Program
from treadle.verification.exports.programs.stock import StockTransformers

COMMANDS = {"transformers": None, "llama.cpp": "llama-server", "ollama": "ollama"}  # the others read GGUF
QUICK = 10  # seconds for a call that takes no work


@dataclass(frozen=True)
class LocalProgram:
    """A program on this machine, which `verify` starts itself."""

    name: str

    @classmethod
    def of(cls, export: Export, asked: str | None) -> Self:
        """Return the program that was asked for, or the usual one. Raise InputError if it cannot run the export."""
        name = asked.lower() if asked else "llama.cpp" if export.gguf else "transformers"
        if name not in COMMANDS:
            raise InputError(f"--in: {asked} is not one of {', '.join(COMMANDS)}; for any other program, give --url")
        command = COMMANDS[name]
        if export.gguf and not command:
            raise InputError(f"--in {name}: {export.folder} is a GGUF export; check it in llama.cpp or ollama")
        if command and not export.gguf:
            raise InputError(f"--in {name}: it runs GGUF files; make one with `treadle export RUN --format gguf`")
        if command:
            servers.find_program(command)
        if name == "ollama":
            _check_modelfile(export)
        return cls(name)

    @contextmanager
    def running(self, export: Export, encoder: Encoder, context: int, fits: bool) -> Iterator[Program]:
        """Yield the program with the export loaded. `fits` is whether the model fits in memory in fp32."""
        if not export.gguf:
            yield StockTransformers(export, encoder, with_model=fits)
        elif self.name == "ollama":
            with servers.ollama_server(export.folder / MODELFILE) as server:
                yield Ollama(server, servers.OLLAMA_MODEL, encoder, num_ctx=context, num_thread=servers.thread_count())
        else:
            with servers.llama_server(export.gguf, export.gguf_adapter, context) as server:
                yield LlamaCpp(server, encoder)


def _check_modelfile(export: Export) -> None:
    """Refuse a Modelfile that would have Ollama run some other model than the file that is checked."""
    assert export.gguf
    modelfile = export.folder / MODELFILE
    if not modelfile.is_file():
        raise InputError(f"--in ollama: {export.folder} has no {MODELFILE}; export it again")
    named = re.search(r'^FROM\s+"?(.+?)"?\s*$', modelfile.read_text(errors="replace"), re.MULTILINE | re.IGNORECASE)
    if not named or (export.folder / named[1]).resolve() != export.gguf.resolve():
        raise InputError(f"--in ollama: {modelfile} is not for {export.gguf.name}; give it `FROM ./{export.gguf.name}`")


@dataclass(frozen=True)
class RemoteProgram:
    """A server that the user has started."""

    server: Connection
    model: str

    @property
    def name(self) -> str:
        return self.server.name

    @classmethod
    def at(cls, url: str, served_name: str | None) -> Self:
        """Return the server at this address. Raise InputError if it does not answer, or its model is not clear."""
        if not ADDRESS.fullmatch(url) or "?" in url:
            raise InputError(
                "--url: it should be like http://127.0.0.1:8000/v1, without a user name, password or query"
            )
        key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):  # checked here, because httpx2's error would quote it
            raise InputError(f"{API_KEY_VARIABLE}: use a key of printable ASCII characters")
        try:
            server = Connection(url.rstrip("/").removesuffix("/v1"), f"the server at {urlsplit(url).netloc}", key)
            names = [str(model["id"]) for model in server.call("/v1/models", timeout=QUICK)["data"] or ()]
        except Refused as error:
            if error.status in (401, 403):
                raise InputError(f"--url: {error}. Put the server's key in {API_KEY_VARIABLE}") from None
            if not served_name:
                raise InputError(f"--url: {error}. Check the address, or name the model with --served-name") from None
            names = []
        except ProgramFailed as error:
            raise InputError(f"--url: {error}") from None
        except (LookupError, TypeError, ValueError):
            raise InputError("--url: /v1/models does not answer as OpenAI's does; check the address") from None
        if not served_name and len(names) != 1:
            raise InputError(
                f"--url: the server has {', '.join(names[:10]) or 'no model'}; name one with --served-name"
            )
        return cls(server, served_name or names[0])

    @contextmanager
    def running(self, export: Export, encoder: Encoder, context: int, fits: bool) -> Iterator[Program]:
        """Yield the server as a program. llama.cpp's and Ollama's own routes show more than OpenAI's."""
        if self._answers("/props", "default_generation_settings"):
            yield LlamaCpp(self.server, encoder, self.model)
        elif self._answers("/api/version", "version") and self._answers("/api/ps", "models"):
            yield Ollama(self.server, self.model, encoder)
        else:
            yield OpenAiServer(self.server, self.model, encoder, export.template_variables)

    def _answers(self, route: str, key: str) -> bool:
        with suppress(Refused, TypeError):
            return key in self.server.call(route, timeout=QUICK)
        return False
