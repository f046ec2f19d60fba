"""`Handler`: what stands behind one base URL. It turns calls into requests, and submits them to a sampler."""

import asyncio
from collections.abc import Sequence

from treadle.data.messages.conversation import Message
from treadle.sampling.sampler import Completion, Request, Submit
from treadle.serving.calls import Call
from treadle.serving.served_model import ServedModel


class Handler:
    """Serves a model. A subclass may decide each call's tokens and settings in `prepare`, and see it in `record`.

    Its methods run on the server's event loop. Any of them may raise `ApiError`.
    """

    def __init__(self, model: ServedModel, submit: Submit) -> None:
        """What `submit` returns is cancelled when the client leaves."""
        self.model = model
        self.submit = submit

    async def prepare(self, call: Call) -> Request:
        """Return the sampler's request for a call."""
        prompt, media = await asyncio.to_thread(self.model.encode, call.prompt, call.prompt_key)
        return self.model.request(call, prompt, media)

    def record(
        self, call: Call, request: Request, completions: Sequence[Completion], messages: Sequence[Message]
    ) -> None:
        """See a call's completions and the messages that they were read as, before the client gets their end.

        It is not called if the sampler has failed, or if the client has left before the sampler finished.
        """
