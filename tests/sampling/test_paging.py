"""The paged engine on real architectures: tight budgets, chunks, prompt scores, failures and memory."""

import ctypes
import dataclasses
import gc
import mmap
import sys
import weakref

import pytest
import torch

import plain
import plain_media
import tiny
import tiny_media
import treadle
from treadle.data.formats.answer_rows import conversation_of
from treadle.data.messages.conversation import Message
from treadle.kernels import attention, sparse_attention
from treadle.models.probe import ModelTraits
from treadle.runtime.errors import InputError
from treadle.sampling.engine import prompt_logits, scheduler
from treadle.sampling.engine.build import build_engine
from treadle.sampling.engine.cache import storage
from treadle.sampling.engine.cache.paged_cache import PagedCache
from treadle.sampling.engine.decoders import cuda_graphs
from treadle.sampling.loading import load_model
from treadle.sampling.prompted_model import PromptedModel
from treadle.sampling.sampler import Request, SamplingParams, complete

pytestmark = pytest.mark.filterwarnings("error:The sampler decodes one completion at a time")

CPU = torch.device("cpu")
GREEDY = SamplingParams(temperature=0)
SPARSE = [] if tiny.OLDEST else ["glm_moe_dsa", "deepseek_v4"]
TEXT = [3 + index * index % 251 for index in range(2000)]


@pytest.fixture
def _small_pages(monkeypatch):
    monkeypatch.setattr(storage, "PAGE_SIZE", 4)
    monkeypatch.setitem(scheduler.PREFILL_TOKENS, "cpu", 7)


def engine_of(folder, slots=4, max_length=64, **options):
    loaded = load_model(folder, False, CPU, "fp32")
    return build_engine(loaded.model, loaded.attend, torch.float32, slots, max_length, **options)


def tight_engine(model, attend, length, loader=None):
    """Return an engine whose pages hold little more than one sequence of this length."""
    roomy = build_engine(model, attend, torch.float32, 4, length, loader).cache.size
    pages = -(-length // roomy.needs.page_size) + 1
    engine = build_engine(model, attend, torch.float32, 4, length, loader)
    size = dataclasses.replace(roomy, pages=(pages,) * len(roomy.pages))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "cache_size", lambda *_: size)
        assert engine.max_length == length
    return engine


@torch.no_grad()
def assert_as_generate(stock, inputs, completion):
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    output = stock.generate(**inputs, max_new_tokens=len(completion.tokens), **options)
    assert completion.tokens == output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    expected = [logits[0].log_softmax(0).max().item() for logits in output.logits]
    assert completion.log_probs == pytest.approx(expected, abs=1e-4)


def text_inputs(prompt):
    ids = torch.tensor([prompt])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@pytest.mark.usefixtures("_small_pages")
@pytest.mark.parametrize(
    "family", ["qwen2", "mistral", "gpt_oss", "llama4_text", "gemma4_text", "qwen3_next", "jamba", "falcon", *SPARSE]
)
def test_under_eviction_and_preemption_it_answers_as_stock_generate(family, tiny_model):
    loaded = load_model(tiny_model(family), False, CPU, "fp32")
    length = 80 if family == "deepseek_v4" else 48  # its compressors make a page 24 tokens
    engine = tight_engine(loaded.model, loaded.attend, length)
    complete(engine, [Request(TEXT[100:140], 1, 0)])  # for the others to evict
    prompts = [TEXT[:9], TEXT[20:23], [*TEXT[:6], 7], TEXT[:26]]
    new_tokens = [length - 22, length - 22, 26, 14]
    groups = complete(engine, [Request(*pair, 0, params=GREEDY) for pair in zip(prompts, new_tokens, strict=True)])
    prompts.append([*prompts[-1], *groups[-1][0].tokens, 9, 9])
    groups += complete(engine, [Request(prompts[-1], 4, 0, params=GREEDY)])
    assert engine.stats().preemptions > 0
    assert groups[-1][0].cached_tokens == (39 if engine.cache.needs.continues else 0)
    stock = plain.load(tiny_model(family))
    for prompt, (completion,) in zip(prompts, groups, strict=True):
        assert_as_generate(stock, text_inputs(prompt), completion)


def image_request(prompted, folder, text, images):
    """Return a request for a question about images, and the stock model's inputs for it."""
    row = tiny_media.row(text, images=images)
    inputs = plain_media.encoded(folder, row | {"messages": [*row["messages"], {"role": "assistant", "content": ""}]})
    ids, media = prompted.encoder.encode_prompt(conversation_of({"images": images}, [Message("user", text)]))
    length = inputs.pop("labels").shape[1]
    inputs = {name: x[:, : len(ids)] if x.shape == (1, length) else x for name, x in inputs.items()}
    assert inputs["input_ids"][0].tolist() == ids
    return Request(ids, 12, 0, params=GREEDY, media=media), inputs


@pytest.mark.usefixtures("_small_pages")
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_are_read_between_chunks_and_found_by_their_content(family, tiny_model, media, monkeypatch):
    """`other.png` has the size of `wide.png`, and so the same tokens."""
    folder = tiny_model(family)
    prompted = PromptedModel(str(folder), False, device="cpu", precision="fp32", media_dir=media)
    questions = [
        ("See <image> and then <image>?", ["wide.png", "tall.png"]),
        ("See <image> and then <image>!", ["wide.png", "tall.png"]),
        ("See <image> and then <image>?", ["other.png", "tall.png"]),
        ("<image>", ["small.png"]),
    ]
    requests, inputs = zip(*(image_request(prompted, folder, *question) for question in questions), strict=True)
    requests = [dataclasses.replace(request, count=3) for request in requests]
    engine = tight_engine(prompted.model, prompted.attend, len(requests[0].prompt) + 14, prompted.loader)
    groups = complete(engine, requests)
    assert groups[1][0].cached_tokens >= requests[1].media[1].end
    assert groups[2][0].cached_tokens == requests[2].media[0].start
    assert engine.stats().preemptions > 0
    stock = plain.load(folder)
    for own_inputs, group in zip(inputs, groups, strict=True):
        assert_as_generate(stock, own_inputs, group[-1])
        assert group[0].tokens == group[1].tokens == group[2].tokens

    # An image that is not what it was fails its own request, in a pass that it shares.
    broken = dataclasses.replace(requests[3].media[0], digest="changed")
    engine = build_engine(prompted.model, prompted.attend, torch.float32, 4, 200, prompted.loader)
    monkeypatch.setitem(scheduler.PREFILL_TOKENS, "cpu", 400)
    bad = engine.submit(dataclasses.replace(requests[3], media=(broken,), count=1))
    assert complete(engine, [requests[0]])[0][0].tokens == groups[0][0].tokens
    assert isinstance(bad.exception(0), InputError)


def resident_bytes(tensor):
    """Return how much of a tensor's memory has been touched, as the system counts it."""
    pages = (ctypes.c_ubyte * -(-tensor.nbytes // mmap.PAGESIZE))()
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), pages)
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux which memory is resident")
def test_eight_completions_of_a_long_prompt_take_under_a_quarter_of_dense_slots(tiny_model):
    engine = engine_of(tiny_model("qwen2", max_position_embeddings=2**17), 8, 2**17)
    (group,) = complete(engine, [Request(TEXT, 64, 0, 8)])
    assert len({tuple(completion.tokens) for completion in group}) == 8
    dense = 8 * 2064 * (2 * 2 * 2 * 16 * 4)  # two layers' keys and values, of two heads, in fp32
    touched = sum(resident_bytes(stream.pages) for stream in engine.decoder.storage.streams)
    assert touched == pytest.approx(engine.stats().allocated_bytes, rel=0.03)
    assert dense / 8 < touched < dense / 6


@pytest.mark.usefixtures("_small_pages")
def test_others_decode_while_a_long_prompt_is_read_and_cancelling_it_frees_its_pages(tiny_model):
    engine = engine_of(tiny_model("qwen3_next"), max_length=200)
    assert engine.max_length == 200
    passes = []
    engine.decoder.model.get_input_embeddings().register_forward_hook(lambda _, x, y: passes.append(y.shape[1]))
    lengths = []
    short = engine.submit(Request(TEXT[:3], 6, 0, on_tokens=lambda _, part: lengths.append(len(part.tokens))))
    long = engine.submit(Request(TEXT[5:150], 6, 0))
    for _ in range(5):
        engine.step()
    assert (short.done(), lengths, passes) == (True, [1, 2, 3, 4, 5, 6], [7, 1] * 5)
    assert engine.stats().used_bytes > 0
    assert (long.cancel(), engine.step(), engine.stats().used_bytes) == (True, False, 0)


@pytest.mark.usefixtures("_small_pages")
@pytest.mark.parametrize("family", ["gemma2", "qwen3_next", "jamba", "falcon"])
@torch.no_grad()
def test_a_prompt_is_scored_as_the_stock_model_does_without_its_whole_logits(family, tiny_model, monkeypatch):
    monkeypatch.setattr(prompt_logits, "SCORED_ROWS", 5)
    engine = engine_of(tiny_model(family))
    complete(engine, [Request(TEXT[:20], 1, 0)])  # the cache has no scores
    rows = []
    engine.decoder.model.get_output_embeddings().register_forward_hook(lambda _, x, y: rows.append(y.shape[1]))
    params = SamplingParams(temperature=0.5)
    requests = [
        Request(TEXT[:length], max_tokens, 0, count, params, top_log_probs=top, score_prompt=True)
        for length, max_tokens, count, top in [(1, 0, 1, 2), (3, 0, 1, 0), (23, 2, 2, 3), (20, 0, 1, 1)]
    ]
    stock = plain.load(tiny_model(family))
    for request, group in zip(requests, complete(engine, requests), strict=True):
        log_probs = stock(torch.tensor([request.prompt])).logits[0, :-1].log_softmax(-1)
        expected = log_probs[range(len(log_probs)), request.prompt[1:]].tolist()
        top = log_probs.topk(request.top_log_probs)
        tops = [dict(zip(*row, strict=True)) for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)]
        for completion in group:
            assert len(completion.tokens) == request.max_tokens
            assert completion.prompt_scores.log_probs == pytest.approx(expected, abs=1e-4)
            assert completion.prompt_scores.top_log_probs == [pytest.approx(one, abs=1e-4) for one in tops if one]
    assert max(rows) == 5


def test_a_request_that_fails_does_so_alone(tiny_model, monkeypatch):
    engine = engine_of(tiny_model("qwen2"), cache_bytes=3 * 16 * 512)
    good = Request(TEXT[:5], 43, 0)
    refused = {
        "room for 48 tokens": Request(TEXT[:5], 44, 0),
        "empty": Request([], 1, 0),
        "token 259": Request([5, 259], 1, 0),
        "logit_bias has the token -1": Request([5], 1, 0, params=SamplingParams(logit_bias=((-1, 1.0),))),
    }
    futures = {message: engine.submit(request) for message, request in refused.items()}
    raising = engine.submit(Request([5], 9, 0, 2, on_tokens=lambda _, part: 1 / (3 - len(part.tokens))))
    (expected,) = complete(engine, [good])
    for message, future in futures.items():
        with pytest.raises(InputError, match=message):
            future.result(0)
    assert isinstance(raising.exception(0), ZeroDivisionError)

    with monkeypatch.context() as patch:
        patch.setattr(engine.decoder, "decode", lambda _: torch.empty(2**60))
        with pytest.raises(RuntimeError):
            complete(engine, [good])
    assert engine.stats().used_bytes == 0
    assert complete(engine, [good])[0][0].tokens == expected[0].tokens


@pytest.mark.usefixtures("_small_pages")
def test_graphs_are_captured_again_after_the_tensors_have_moved(tiny_model, monkeypatch):
    """The tensors grow as on an accelerator. The stand-in for a graph fails if they are not where it saw them."""

    def places():
        tensors = [
            *(stream.pages for stream in engine.decoder.storage.streams),
            *engine.decoder.storage.fixed_tensors(),
        ]
        return [tensor.data_ptr() for tensor in tensors]

    def capture(work):
        captured = places()
        return lambda: work() if places() == captured else pytest.fail("a graph was replayed on tensors that had moved")

    monkeypatch.setattr(cuda_graphs, "capture_on", lambda device: capture)
    monkeypatch.setattr(storage, "LAZY_MEMORY", ())
    engine = engine_of(tiny_model("qwen3_next"), 8)
    prompts = [TEXT[start : start + 6] for start in range(6)]
    groups = complete(engine, [Request(prompt, 10, 0, params=GREEDY) for prompt in prompts])
    assert engine.decoder.graphs.usable
    assert engine.stats().allocated_bytes < engine.stats().capacity_bytes
    stock = plain.load(tiny_model("qwen3_next"))
    for prompt, (completion,) in zip(prompts, groups, strict=True):
        assert_as_generate(stock, text_inputs(prompt), completion)


def test_rollouts_find_as_much_in_the_cache_after_an_evaluation_as_after_a_resume(make_rl, tmp_path, monkeypatch):
    """A cached prefix may be rounded in another way than a new one, and a resumed run starts with an empty cache."""
    rows = [{"prompt": f"A long preamble that all of them share. {number}", "number": number} for number in range(6)]
    held_out = str(tiny.write_rows(tmp_path / "held_out.jsonl", rows[:1]))
    start = PagedCache.start
    found = []
    monkeypatch.setattr(PagedCache, "start", lambda *args: found[-1].append(args[2].length) or start(*args))
    for stops in ([2], [1, 2]):
        recipe = make_rl("qwen2", rows=rows, data={"eval": held_out}, train={"eval_every": 1})
        found.append([])
        for steps in stops:
            treadle.train(recipe, [f"train.steps={steps}"])
    assert found[0] == found[1]


def test_automatic_rows_run_more_rollouts_at_once_than_fit_at_their_longest(make_rl, monkeypatch):
    def loss_and_engine():
        recipe = make_rl("qwen2", train={"steps": 1}, batch={"rows": 4})
        return treadle.train(recipe).metrics[0]["loss"], engines[-1]

    engines = []
    step = scheduler.Engine.step
    monkeypatch.setattr(scheduler.Engine, "step", lambda engine: engines.append(engine) or step(engine))
    expected, _ = loss_and_engine()
    monkeypatch.setattr(ModelTraits, "slots_in", lambda *_: 4)
    loss, engine = loss_and_engine()
    assert (engine.cache.size.slots, engine.stats().capacity_bytes) == (12, 4 * 2 * 16 * 512)
    assert loss == pytest.approx(expected, abs=1e-5)


def test_eager_attention_after_a_prefix_never_holds_all_scores(tiny_model, monkeypatch):
    monkeypatch.setitem(scheduler.PREFILL_TOKENS, "cpu", 20)
    monkeypatch.setitem(sparse_attention.TILE_ELEMENTS, "cpu", 4 * 40 * 3)  # three queries of four heads
    engine = engine_of(tiny_model("gpt_oss"))
    shapes = set()
    eager = attention.eager_attention
    monkeypatch.setattr(
        attention, "eager_attention", lambda q, k, *rest: shapes.add((q.shape[2], k.shape[2])) or eager(q, k, *rest)
    )
    ((completion,),) = complete(engine, [Request(TEXT[:40], 2, 0, params=GREEDY)])
    assert max(queries for queries, keys in shapes if keys > 23) == 3
    assert_as_generate(plain.load(tiny_model("gpt_oss")), text_inputs(TEXT[:40]), completion)


def test_the_engine_keeps_nothing_of_a_request_that_has_ended_failed_or_left(tiny_model):
    engine = engine_of(tiny_model("qwen2"), 2)
    requests = [Request([5], 3, 0), Request([6], 9, 0, on_tokens=lambda *_: 1 / 0), Request([7], 9, 0, 3)]
    futures = [engine.submit(request) for request in requests]
    references = [weakref.ref(one) for one in (*requests, *futures)]
    engine.step()
    futures[-1].cancel()
    complete(engine, [])
    del requests, futures
    gc.collect()
    assert [reference() for reference in references] == [None] * 6


def test_it_goes_on_after_its_tensors_could_not_grow(tiny_model, monkeypatch):
    reserve = storage.GrowingTensor.reserve

    def reserve_on_a_small_device(tensor, rows):
        if rows > 4:
            raise torch.OutOfMemoryError
        return reserve(tensor, rows)

    monkeypatch.setattr(storage, "LAZY_MEMORY", ())
    monkeypatch.setattr(storage.GrowingTensor, "reserve", reserve_on_a_small_device)
    engine = engine_of(tiny_model("qwen2"), max_length=200)
    with pytest.raises(torch.OutOfMemoryError):
        complete(engine, [Request(TEXT[:100], 2, 0)])
    ((completion,),) = complete(engine, [Request(TEXT[:20], 4, 0, params=GREEDY)])
    assert_as_generate(plain.load(tiny_model("qwen2")), text_inputs(TEXT[:20]), completion)


def test_the_spare_rows_of_a_graph_may_differ_between_its_runs():
    """A hybrid's spare slots write other keys to the same place, and on a GPU any of them may win."""
    graphs = cuda_graphs.Graphs(lambda _, x: torch.cat([x[:2], 100 * torch.rand(2)]), lambda work: work, CPU)
    for first in (1.0, 5.0):
        assert graphs(1, [torch.tensor([first, 2, 0, 0])], rows=2).tolist() == [first, 2]
    assert graphs.usable


def test_a_pass_copies_a_shared_prefix_for_only_a_few_sequences(tiny_model, monkeypatch):
    monkeypatch.setitem(scheduler.PREFILL_TOKENS, "cpu", 32)
    monkeypatch.setattr(scheduler, "COPIED_TOKENS_RATIO", 8)
    engine = engine_of(tiny_model("qwen2"), 8, 128)
    complete(engine, [Request(TEXT[:100], 1, 0)])
    passes = []
    prefill = engine.decoder.prefill
    monkeypatch.setattr(engine.decoder, "prefill", lambda chunks: passes.append(len(chunks)) or prefill(chunks))
    futures = [engine.submit(Request([*TEXT[:100], 10 + last], 1, 0)) for last in range(7)]
    engine.step()
    assert (passes, all(future.done() for future in futures)) == ([2, 2, 2, 1], True)


@pytest.mark.usefixtures("_small_pages")
@pytest.mark.parametrize("waits_for", ["a reader", "pages"])
def test_a_waiting_prompt_is_not_looked_up_at_every_step(waits_for, tiny_model, monkeypatch):
    engine = engine_of(tiny_model("qwen2"), max_length=200, cache_bytes=200 * 512)
    looked_up = []
    match = PagedCache.match
    monkeypatch.setattr(PagedCache, "match", lambda *args: looked_up.append(args[1]) or match(*args))
    if waits_for == "a reader":
        requests = [Request([*TEXT[:140], last], 2, 0) for last in (5, 6)]
    else:
        requests = [Request(TEXT[:7], 40, 0), Request(TEXT[1:196], 2, 0)]
    _, (second,) = complete(engine, requests)
    assert second.cached_tokens == (140 if waits_for == "a reader" else 0)
    assert len(looked_up) <= 6
