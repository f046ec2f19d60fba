"""One or several vLLM servers as the sampler. `docs/vllm.md` says how to start them."""

import contextlib
import copy
import dataclasses
import itertools
import secrets
from concurrent.futures import Future
from pathlib import Path

import torch

from treadle.models.lora.adapters import adapted_ends
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.values import listed
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.runtime.threads import in_thread
from treadle.sampling.sampler import Completion, Request, RequestFailed, SamplerLost, SamplingParams, resolve
from treadle.sampling.vllm.balancer import LoadBalancer
from treadle.sampling.vllm.completions import read_completions, read_prompt_scores, request_body, scoring_body
from treadle.sampling.vllm.sampling_limits import check_params
from treadle.sampling.vllm.served_model import check_served_model
from treadle.sampling.vllm.server import COMPLETIONS, ErrorStatus, Server, on_each, servers_at
from treadle.sampling.vllm.transfer.adapters import AdapterSync
from treadle.sampling.vllm.transfer.folder import WeightsFolder
from treadle.sampling.vllm.transfer.tensors import Chunks
from treadle.sampling.vllm.transfer.whole_weights import WholeWeightSync


class VllmSampler:
    """A `SyncedSampler` on vLLM servers. Each request goes to one of them, and new weights go to all."""

    def __init__(
        self,
        recipe: Recipe,
        source: SourceModel,
        folder: Path,
        params: SamplingParams,
        max_length: int,
        device: torch.device,
    ) -> None:
        """Check that every server can serve requests with `params`, of up to `max_length` tokens. No weight is read.

        `device` is the one on which `load` gets the weights.
        """
        settings = recipe.sampler
        assert settings.url
        adapters = recipe.lora is not None and settings.adapters
        _check_recipe(recipe, source, adapters)
        self.servers = servers_at(listed(settings.url), settings.timeout)
        self.restarts = 0  # how often `load` has found a server without the weights that it was sent
        self._vocabulary = source.config.get_text_config().vocab_size
        self._balancer = LoadBalancer(len(self.servers))

        def check(server: Server) -> None:
            check_served_model(server, recipe, source, adapters, max_length)
            if adapters or not server.is_paused():  # a broken transfer leaves it unable to sample until the next one
                check_params(params, server, section="objective.")

        weights_folder = WeightsFolder(Path(settings.weights_dir or folder))
        self._sync: AdapterSync | WholeWeightSync
        try:
            on_each(self.servers, check)
            if adapters:
                self._sync = AdapterSync(self.servers, recipe, source, weights_folder)
            else:
                self._sync = WholeWeightSync(self.servers, recipe, source, weights_folder, device)
        except (RequestFailed, SamplerLost) as error:
            raise InputError(f"sampler.url: no usable vLLM server at {error}") from None

    @property
    def transfer(self) -> str:
        """Tell the user how the weights travel."""
        return self._sync.description

    def submit(self, request: Request) -> Future[list[Completion]]:
        """Send a request from a thread of its own. One that vLLM cannot answer exactly fails with InputError."""
        index = self._balancer.acquire(request)
        future: Future[list[Completion]] = Future()

        def sample() -> list[Completion]:
            try:
                return self._sample(self.servers[index], request, future)
            finally:
                self._balancer.release(index, request)

        in_thread(sample).add_done_callback(lambda done: _pass_on(done, future))
        return future

    def submit_check(self, request: Request, server: Server) -> Future[list[Completion]]:
        """Send a request to this server, whose log shows it as treadle's own check."""
        return in_thread(self._sample, server, request, Future(), f"treadle-check-{secrets.token_hex(8)}")

    def step(self) -> bool:
        return False

    def _sample(
        self, server: Server, request: Request, future: Future[list[Completion]], request_id: str | None = None
    ) -> list[Completion]:
        if request.media:
            raise InputError("sampler.url: a server is sent tokens only, and the request has media")
        with server.named_in_errors():
            check_params(request.params, server)
            try:
                with self._sync.serving(server) as model:
                    return self._complete(server, model, request, future, request_id)
            except RequestFailed as error:
                if isinstance(error, ErrorStatus) and error.status == 404:  # it has restarted, and lost the adapter
                    raise SamplerLost(str(error)) from None
                if isinstance(error, ErrorStatus) and error.status == 400:
                    raise InputError(f"sampler.url: {server.name} refuses a request: {error}") from None
                if not future.cancelled():
                    server.check_health()
                raise

    def _complete(
        self, server: Server, model: str, request: Request, future: Future[list[Completion]], request_id: str | None
    ) -> list[Completion]:
        completions = [Completion(truncated=not request.max_tokens) for _ in range(request.count)]
        if request.score_prompt:
            scores = read_prompt_scores(server.call(COMPLETIONS, scoring_body(request, model)), request)
            for completion in completions:
                completion.prompt_scores = scores
        if not request.max_tokens:
            return completions

        sent = request if request.params.temperature else _one_for_all(request)
        body = request_body(sent, model) | ({"request_id": request_id} if request_id else {})
        with contextlib.closing(server.stream_completions(body)) as stream:  # vLLM aborts a request that is closed
            events = itertools.takewhile(lambda _: not future.cancelled(), stream)
            read_completions(events, sent, self._vocabulary, completions[: sent.count])
        completions[sent.count :] = [copy.deepcopy(completions[0]) for _ in range(sent.count, request.count)]
        return completions

    def load(self, chunks: Chunks, version: int) -> None:
        """Send the weights to all servers at once. Raises SamplerLost unless every one has them."""

        def has_restarted(server: Server) -> bool:
            server.wait_until_healthy()
            return not self._sync.is_loaded(server)

        try:
            restarted = list(itertools.compress(self.servers, on_each(self.servers, has_restarted)))
            for server in restarted:
                server.note_restart()
                self.restarts += 1
            self._sync.send(chunks, version)
        except RequestFailed as error:
            raise SamplerLost(f"the weights did not arrive at {error}") from None

    def close(self) -> None:
        self._sync.close()
        for server in self.servers:
            server.close()


def _check_recipe(recipe: Recipe, source: SourceModel, adapters: bool) -> None:
    """Refuse weights that vLLM cannot be sent."""
    if source.pieces is None and not adapters:
        raise InputError("sampler.url: treadle cannot write this model's tensors as vLLM reads them; use lora")
    if recipe.lora and (ends := adapted_ends(source.architecture, recipe.lora)):
        raise InputError(f"sampler.url: treadle cannot send vLLM an adapter on {min(ends)}; remove either")
    if adapters and (reason := source.adaptation.beyond_plain_lora):
        raise InputError(f"sampler.adapters: vLLM takes only plain adapters, and {reason}; set sampler.adapters: false")
    if adapters and recipe.sampler.transfer == "nccl":
        raise InputError(
            "sampler.transfer: vLLM loads an adapter only from a folder; remove it, or set sampler.adapters: false"
        )


def _one_for_all(request: Request) -> Request:
    """Return a greedy request for one completion that streams as all of them, since vLLM gives only one."""

    def on_tokens(_: int, completion: Completion) -> None:
        if request.on_tokens:
            for index in range(request.count):
                request.on_tokens(index, completion)

    return dataclasses.replace(request, count=1, on_tokens=on_tokens)


def _pass_on(done: Future[list[Completion]], future: Future[list[Completion]]) -> None:
    """Give a request's future the outcome of its thread, unless the request was cancelled."""
    if not done.exception():
        resolve(future, done.result())
    elif future.set_running_or_notify_cancel():
        future.set_exception(done.exception())
