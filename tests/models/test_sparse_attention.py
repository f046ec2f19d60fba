"""Sparse attention on packs and in the sampler, against stock transformers on each sample by itself."""

import functools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fake_gpu
import own_loop
import plain
import plain_grpo
import plain_media
import planned
import tiny
import treadle
from small_tiles import with_small_tiles
from treadle.kernels import sparse_attention
from treadle.models.sparse import modules, paths
from treadle.models.stock import skeleton
from treadle.parallel.mesh import MeshSizes
from treadle.planning.fake_model import FakeModel
from treadle.sampling.engine.build import build_engine
from treadle.sampling.engine.decoders.paged_decoder import PagedDecoder
from treadle.sampling.loading import load_model
from treadle.sampling.sampler import Request, complete

pytestmark = pytest.mark.skipif(tiny.OLDEST, reason="its indexers have other code, which is not packed")

CPU = torch.device("cpu")
LISTED = ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"]
# Types that no line of treadle names. Their indexers follow the same protocol.
UNLISTED = {
    "axk2": tiny.MLA_MOE | tiny.INDEXER,
    "hy_v4": tiny.MLA_MOE | tiny.INDEXER | {"hc_mult": 2},
    "qwen4_text": {
        **{"head_dim": 16, "hc_count": 2, "hc_lowrank": 8, "layer_types": ["linear_attention", "indexed_attention"]},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2},
        **{"linear_num_value_heads": 4, "indexer_head_dim": 16, "indexer_budget": 6, "indexer_compress_ratio": 3},
    },
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory, tiny_model):
    @functools.cache
    def folder(family):
        if family in LISTED:
            return tiny_model(family)
        return tiny.save(tiny.build(family, **UNLISTED[family]), tmp_path_factory.mktemp(family))

    return folder


def row_of(ids):
    return {"input_ids": ids, "labels": [-100] * (len(ids) - 2) + ids[-2:]}


def dialogues():
    """Rows that share 70 tokens, then in two groups 1 or 9 more, and a short row. Segments end within groups."""
    draw = random.Random(0)

    def tokens(first, count):
        return [first, *draw.choices(range(3, 250), k=count - 1)]

    system = tokens(3, 70)
    earlier = [tokens(4, 1), tokens(5, 9)]
    samples = [[*system, *earlier[number % 2], *tokens(10 + number, 3 + 4 * number)] for number in range(4)]
    return [row_of(ids) for ids in (*samples, tokens(20, 2 + 1))]


@pytest.fixture(scope="module")
def stock(folder_of):
    return functools.cache(
        lambda family: plain_media.train(plain.load(folder_of(family)), folder_of(family), [dialogues()])
    )


@pytest.fixture
def recipe_for(make_recipe, folder_of):
    return lambda family, **sections: make_recipe(folder_of(family), moe={"counts": "exact"}, **sections)


def assert_same(found, expected):
    assert found.losses == pytest.approx(expected.losses, rel=1e-5)
    assert found.norms == pytest.approx(expected.norms, rel=1e-4)
    plain.assert_close(found.grads[0], expected.grads[0], 1e-4)


@pytest.mark.parametrize(
    ("family", "recompute", "gather_cost"),
    [
        ("deepseek_v32", "none", 0),
        ("glm_moe_dsa", "selective", 128),
        ("glm_moe_dsa", "tiled", 0),
        ("deepseek_v4", "selective", 0),
        ("deepseek_v4", "tiled", 128),
        *((family, "full", 128) for family in UNLISTED),
    ],
)
def test_shared_prefixes_train_like_stock_transformers(family, recompute, gather_cost, recipe_for, stock, monkeypatch):
    layouts = []
    tiles_of = sparse_attention.tiles_of
    monkeypatch.setattr(sparse_attention, "tiles_of", lambda *args: layouts.append(args[0]) or tiles_of(*args))
    wrapper = functools.partial(with_small_tiles, gather_cost=gather_cost)
    found = own_loop.train(recipe_for(family, train={"recompute": recompute}), [dialogues()], wrapper=wrapper)
    assert_same(found, stock(family))
    assert sum(layouts[-1].lengths) == 70 + 1 + 9 + (3 + 7 + 11 + 15) + 3


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm_moe_dsa", "sequence"),
        ("deepseek_v4", "sequence"),
        ("glm_moe_dsa", "tensor"),
        ("deepseek_v4", "tensor"),
        ("deepseek_v32", "pipeline"),
    ],
)
def test_so_they_do_on_two_ranks(family, layout, recipe_for, stock):
    recipe = recipe_for(family, parallel={layout: 2}, train={"recompute": "selective"})
    assert_same(own_loop.train(recipe, [dialogues()], processes=2, wrapper=with_small_tiles), stock(family))


def test_selective_recomputation_keeps_the_picks_of_an_indexer_with_adapters(recipe_for, monkeypatch):
    calls = []
    picks = paths.picks_along_paths
    monkeypatch.setattr(paths, "picks_along_paths", lambda *args: calls.append(args) or picks(*args))
    histories = []
    for recompute in ("none", "selective"):
        recipe = recipe_for("glm_moe_dsa", lora={"rank": 3}, train={"recompute": recompute})
        with treadle.Trainer(recipe) as trainer:
            calls.clear()
            histories.append(trainer.forward_backward(dialogues()) | trainer.optim_step())
        assert len(calls) == 2  # one of the three layers has no indexer
    assert histories[1]["grad_norm"] == pytest.approx(histories[0]["grad_norm"], rel=1e-6)


@pytest.mark.parametrize(("family", "longest_dense"), [("glm_moe_dsa", 6), ("deepseek_v4", 11)])
def test_an_indexer_runs_only_where_it_leaves_keys_out(family, longest_dense, recipe_for, folder_of, monkeypatch):
    calls = []
    picks = paths.picks_along_paths
    monkeypatch.setattr(paths, "picks_along_paths", lambda *args: calls.append(args) or picks(*args))
    with treadle.Trainer(recipe_for(family)) as trainer:
        for length in (longest_dense, longest_dense + 1):
            calls.clear()
            ids = list(range(9, 9 + length))
            rows = [{"input_ids": one, "labels": one} for one in (ids, ids[::-1])]
            expected = plain_media.train(plain.load(folder_of(family)), folder_of(family), [rows])
            assert trainer.forward_backward(rows)["loss"] == pytest.approx(expected.losses[0], rel=1e-5)
            assert bool(calls) == (length > longest_dense)
            trainer.optim_step(lr=0)


class LargestTensor(TorchDispatchMode):
    """Records the largest product of the two longest dimensions of any tensor that is made."""

    area = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.ndim > 1:
                self.area = max(self.area, sorted(tensor.shape)[-2] * max(tensor.shape))
        return result


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_no_tensor_is_quadratic_in_a_long_sample(family, make_recipe, tiny_model, monkeypatch):
    monkeypatch.setitem(sparse_attention.TILE_ELEMENTS, "cpu", 2**20)
    length = 1500
    row = row_of(random.Random(0).choices(range(3, 250), k=length))
    recipe = make_recipe(tiny_model(family, max_position_embeddings=2048), data={"max_length": 2048})
    with treadle.Trainer(recipe) as trainer, LargestTensor() as largest:
        trainer.forward_backward([row])
    assert length * 64 < largest.area < length * length // 4


def test_an_indexer_scores_in_fp32_under_autocast():
    attention = tiny.build("deepseek_v32").model.layers[0].self_attn
    tables = torch.ones(1, 2, 8), torch.zeros(1, 2, 8)
    attention.indexer.index_topk = 1
    torch.nn.init.ones_(attention.indexer.weights_proj.weight)
    call = modules.Call.of(attention.indexer, torch.ones(1, 2, 64), torch.randn(1, 2, 24), tables).narrowed(1, 1)
    key = torch.randn(16).bfloat16().float()
    for best in (0, 1):  # in bf16 the two keys are equal
        keys = torch.stack([key, key])[None]
        keys[0, best] *= 1.0001
        with torch.autocast("cpu", torch.bfloat16):
            assert call.picks(torch.arange(3)[None], keys).item() == best


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4", *UNLISTED])
@torch.no_grad()
def test_batches_and_later_turns_have_the_stock_models_log_probabilities(family, folder_of):
    """The prompts are short enough for dense attention, or not, and the completions cross that length."""
    loaded = load_model(folder_of(family), False, CPU, "fp32")
    engine = build_engine(loaded.model, loaded.attend, torch.float32, 3, 60)
    assert isinstance(engine.decoder, PagedDecoder)
    stock = plain.load(folder_of(family))

    def check(requests):
        groups = complete(engine, requests)
        for request, group in zip(requests, groups, strict=True):
            for completion in group:
                expected = plain_grpo.log_probs(stock, request.prompt, completion.tokens, 1.0)
                assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
        return groups

    check([Request([50, 51], 16, 0, 2)])
    requests = [Request([*range(50, 50 + n)], 20, n, stop_ids=range(2, 40)) for n in (1, 23, 8, 13)]
    starts = [[*request.prompt, *one.tokens] for request, (one,) in zip(requests, check(requests), strict=True)]
    turns = [Request([*start, *range(60, 67)], 5, 0) for start in starts]
    read = []
    loaded.model.get_input_embeddings().register_forward_hook(lambda _, x, y: read.append(y.shape[1]))
    check(turns)
    assert sum(read) < sum(len(turn.prompt) for turn in turns)


def test_a_stack_of_experts_is_never_allocated_to_build_a_skeleton():
    config = tiny.build("glm_moe_dsa").config
    config.moe_intermediate_size = 2**32
    assert skeleton(config, False).model.layers[1].mlp.experts.down_proj.shape == (4, 64, 2**32)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_a_plan_traces_one_tile_of_a_long_sample(family, make_recipe, tiny_model, monkeypatch):
    folder = tiny_model(family, max_position_embeddings=2**16)
    recipe = make_recipe(folder, data={"train": "absent.jsonl", "max_length": 2**16}, train={"device": "auto"})
    model = FakeModel(planned.workload_of(recipe, planned.H100), MeshSizes(), uses_fsdp=False)
    tiles = []
    attend = sparse_attention._attend_tile
    monkeypatch.setattr(sparse_attention, "_attend_tile", lambda *args: tiles.append(args[0]) or attend(*args))
    trace = model.trace(2**16, "none")
    assert model.trace_error is None
    assert len(tiles) == 2 * 3  # both passes of each layer
    assert max(phase.peak for phase in trace.forward) < 2**32  # the bytes of a mask over the sample


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"objective": {"name": "diffusion"}}, "objective.name: .* sparse attention"),
        ({"optimizer": {"name": "muon", "qk_clip": 100}}, "optimizer.qk_clip: .* sparse attention"),
    ],
)
def test_what_sparse_attention_rules_out_is_refused_by_name(sections, message, make_recipe):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make_recipe("deepseek_v32", **sections))


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_rollouts_have_the_trainers_log_probabilities(family, make_rl):
    """The sampler borrows the frozen tensors, which include the routers' biases and their tables for hash routing."""
    result = treadle.train(make_rl(family, train={"steps": 2}, lora={"rank": 3}))
    assert 0 < max(row["sampling/sampling_logp_difference/max"] for row in result.metrics) < 1e-4


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_step_with_real_heads_waits_for_the_gpu_only_at_its_end(family, tmp_path):
    small = {"num_hidden_layers": 4, "n_routed_experts": 16, "vocab_size": 512, "hidden_size": 256}
    folder = fake_gpu.model_folder(tmp_path, {"model_type": family, "index_topk": 32, **small})
    recipe = {"model": {"name": folder}, "data": {"max_length": 512}, "batch": {"micro_tokens": 512}}
    recipe |= {"lora": {"rank": 16}, "train": {"recompute": "selective"}}
    steps = [fake_gpu.token_rows([30, 20]), fake_gpu.token_rows([250, 20])]
    short, long = fake_gpu.train(recipe, steps, traces=False)
    assert short.forward_backward.read_backs.total() == long.forward_backward.read_backs.total() == 2
    # Samples that are no longer than its top-k are dense in DeepSeek-V3.2, and go to a fused kernel.
    assert any("attention_backward" in name for name in short.launches) == (family == "deepseek_v32")
    assert long.launches["topk"] > short.launches["topk"]
