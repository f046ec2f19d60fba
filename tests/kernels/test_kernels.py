"""Each back end against its formula, and the memory that it is there to save."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from treadle.kernels import attention, attention_choice, chunked_head, head
from treadle.kernels.elementwise import rms_norm, swiglu
from treadle.kernels.layout import AttentionLayout


def assert_same_function(ours, theirs, *shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, expected = ours(*inputs), theirs(*inputs)
    outer = torch.randn_like(expected)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, inputs, outer)],
        [expected, *torch.autograd.grad(expected, inputs, outer)],
        rtol=1e-4,
        atol=1e-4,
    )


def test_rms_norm_and_swiglu():
    assert_same_function(lambda x, w: rms_norm(x, w, 0.1), lambda x, w: F.rms_norm(x, (8,), w, 0.1), (2, 5, 3, 8), (8,))
    assert_same_function(swiglu, lambda gate, up: F.silu(gate) * up, (5, 8), (5, 8))


@pytest.mark.parametrize(
    "logit_transform", [head.LogitTransform(), head.LogitTransform(0.5), head.LogitTransform(2.0, 3.0)]
)
@pytest.mark.parametrize("count", [0, 1, 300])
def test_the_chunked_head(logit_transform, count, monkeypatch):
    monkeypatch.setattr(chunked_head, "chunk_logits", lambda device: 1)
    targets, weights = torch.arange(count) % 11, torch.linspace(0.5, 2, count)

    def logits(hidden, weight, bias):
        z = F.linear(hidden, weight, bias) * logit_transform.scale
        return logit_transform.cap * (z / logit_transform.cap).tanh() if logit_transform.cap else z

    def losses(*inputs):
        return F.cross_entropy(logits(*inputs), targets, reduction="none")

    def tempered(*inputs):
        log_probs = (logits(*inputs) / 0.7).log_softmax(-1)
        return torch.stack([log_probs[torch.arange(count), targets], -(log_probs.exp() * log_probs).sum(-1)])

    def stacked(scores):
        return torch.stack([scores.log_probs, scores.entropy])

    def chunked(hidden, weight, bias):
        return chunked_head.ChunkedHead(hidden, targets, weight, bias, logit_transform)

    shapes = (count, 6), (11, 6), (11,)
    assert_same_function(lambda *x: -chunked(*x).scores().log_probs, losses, *shapes)
    assert_same_function(lambda *x: chunked(*x).cross_entropy(weights), lambda *x: losses(*x) @ weights, *shapes)
    assert_same_function(lambda *x: stacked(chunked(*x).scores(0.7)), tempered, *shapes)
    assert_same_function(lambda *x: stacked(head.ReferenceHead(logits(*x), targets).scores(0.7)), tempered, *shapes)


@pytest.mark.parametrize("count", [0, 5, 300])
def test_the_head_adds_to_its_weights_gradient_in_place(count, monkeypatch):
    monkeypatch.setattr(chunked_head, "chunk_logits", lambda device: 1)
    hidden, targets, weight = torch.randn(count, 300) / 9, torch.arange(count) % 11, torch.randn(11, 300)
    found = []
    for in_place in (False, True):
        own, x = weight.clone().requires_grad_(), hidden.clone().requires_grad_()
        backend = chunked_head.ChunkedHead(x, targets, own, None, head.LogitTransform(0.5, 3.0), adds_in_place=in_place)
        for loss in (backend.cross_entropy(torch.ones(count)), backend.scores().entropy.sum()):
            (loss / 3).backward()
        found.append((own.grad, x.grad))
    torch.testing.assert_close(*found)


def test_entropy_survives_an_impossible_token():
    bias = torch.tensor([0, 4, -torch.inf], requires_grad=True)
    chunked = chunked_head.ChunkedHead(
        torch.zeros(1, 2), torch.tensor([1]), torch.ones(3, 2), bias, head.LogitTransform()
    )
    for backend in (chunked, head.ReferenceHead(bias[None], torch.tensor([1]))):
        entropy = backend.scores().entropy
        assert entropy.item() == pytest.approx(0.090095, abs=1e-6)
        assert torch.autograd.grad(entropy, bias)[0].isfinite().all()


@pytest.mark.parametrize("method", ["scores", "cross_entropy"])
def test_full_logits_never_exist(method, monkeypatch):
    monkeypatch.setattr(chunked_head, "chunk_logits", lambda device: 128 * 500)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, weight = (torch.randn(rows, 4, requires_grad=True) for rows in (1024, 500))
    chunked = chunked_head.ChunkedHead(hidden, torch.zeros(1024, dtype=torch.long), weight, None, head.LogitTransform())
    with Watch():
        loss = chunked.scores().log_probs.sum() if method == "scores" else chunked.cross_entropy(torch.ones(1024))
        loss.backward()
    assert max(sizes) == 128 * 500


@pytest.mark.parametrize("backend", ["sdpa", "reference"])
@pytest.mark.parametrize("window", [None, 4])
def test_attention_stays_inside_each_sample_and_window(backend, window):
    layout = AttentionLayout.of((12, 1, 6))
    sample, place = torch.tensor([0] * 12 + [1] + [2] * 6), torch.arange(19)
    behind = place[:, None] - place
    mask = (sample[:, None] == sample) & (behind >= 0) & (behind < (window or 99))

    def dense(*inputs):
        q, k, v = (tensor.transpose(0, 1) for tensor in inputs)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True).transpose(0, 1)

    def packed(*inputs):
        return attention.BACKENDS[backend](*inputs, layout, attention.AttentionRule(0.3, window))

    assert_same_function(packed, dense, (19, 4, 8), (19, 2, 8), (19, 2, 6))
    first = [torch.randn(19, 2, 8) for _ in range(3)]
    second = [torch.cat([torch.randn(12, 2, 8), tensor[12:]]) for tensor in first]
    assert torch.equal(packed(*first)[12:], packed(*second)[12:])


@pytest.mark.parametrize("backend", ["sdpa", "reference"])
@pytest.mark.parametrize("window", [None, 4])
def test_a_segment_sees_its_ancestors_and_windows_go_by_position(backend, window):
    layout = AttentionLayout.of((3, 2, 4, 1, 2), (None, 0, 0, 2, None))
    segment, position = (
        torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2, 3, 4, 4]),
        torch.tensor([0, 1, 2, 3, 4, 3, 4, 5, 6, 7, 0, 1]),
    )
    related = torch.tensor([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 0, 1, 1, 0], [0, 0, 0, 0, 1]]).bool()
    behind = position[:, None] - position
    mask = related[segment][:, segment] & (behind >= 0) & (behind < (window or 99))

    def dense(*inputs):
        q, k, v = (tensor.transpose(0, 1) for tensor in inputs)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True).transpose(0, 1)

    def packed(*inputs):
        return attention.BACKENDS[backend](*inputs, layout, attention.AttentionRule(0.3, window))

    assert_same_function(packed, dense, (12, 4, 8), (12, 2, 8), (12, 2, 6))


@pytest.mark.parametrize("window", [None, 3, 11])
@pytest.mark.parametrize("parents", [(), (None, 0, 1, 0)])
def test_tiles_of_queries_give_the_whole_segments_result(monkeypatch, window, parents):
    monkeypatch.setitem(attention.TILES, "cpu", (4, 15))
    layout, rule = AttentionLayout.of((13, 1, 18, 4), parents), attention.AttentionRule(0.3, window)
    inputs, outer = [torch.randn(36, heads, 8, requires_grad=True) for heads in (4, 2, 2)], torch.randn(36, 4, 8)
    results = (backend(*inputs, layout, rule) for backend in (attention.sdpa, attention.reference))
    torch.testing.assert_close(*([result, *torch.autograd.grad(result, inputs, outer)] for result in results))


def test_an_entry_is_tried_before_it_is_trusted():
    def tried(backend):
        return attention_choice.disagreement(
            backend,
            attention.AttentionCall(attention.AttentionRule(1, 99), 4, 16, 8),
            torch.device("cpu"),
            torch.bfloat16,
        )

    assert tried(attention.sdpa) is None
    assert "differs" in tried(
        lambda q, k, v, layout, rule: attention.sdpa(q, k, v, layout, attention.AttentionRule(rule.scale, 6))
    )
    assert "differs" in tried(lambda q, k, v, *rest: attention.sdpa(q, 0.5 * (k + k.detach()), v, *rest))
    assert "fails its self-test" in tried(attention.varlen)  # it has no CPU kernel
