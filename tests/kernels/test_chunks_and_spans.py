"""Chunked attention and two-way spans on every back end, against masks that are written out token by token."""

import dataclasses
import functools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

import gpu_libraries
from treadle.data.packing.pack import Pack
from treadle.data.sample import Media, Sample
from treadle.kernels import attention, max_logits, slots, two_way
from treadle.kernels.attention import AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.libraries import flex
from treadle.kernels.self_test import disagreement

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
LENGTHS = (23, 9, 140, 1, 17, 6)
PARENTS = (None, 0, 0, 2, None, None)
# At a root's start, side by side, in a branch and longer than the window, of one token, and a whole segment.
SPANS = (range(4), range(8, 13), range(13, 20), range(40, 160), range(175, 176), range(190, 196))
RULES = {
    "spans": AttentionRule(0.3, two_way=True),
    "spans in a window": AttentionRule(0.3, 6, two_way=True),
    "spans ignored": AttentionRule(0.3),
    "chunks": AttentionRule(0.3, chunk=10),
    "one chunk's prefix": AttentionRule(0.3, chunk=23),
}
SHAPES = [(sum(LENGTHS), heads, 16) for heads in (4, 2, 2)]


def written_out(rule):
    paths = []
    mask = torch.zeros(sum(LENGTHS), sum(LENGTHS), dtype=torch.bool)
    span_of = {token: span for span in SPANS for token in span} if rule.two_way else {}
    for index, parent in enumerate(PARENTS):
        own = range(sum(LENGTHS[:index]), sum(LENGTHS[: index + 1]))
        paths.append([*([] if parent is None else paths[parent]), *own])
        for query in own:
            place = paths[-1].index(query)
            seen = [
                key
                for key_place, key in enumerate(paths[-1])
                if (key_place <= place or key in span_of.get(query, ()))
                and (not rule.window or key_place > place - rule.window)
                and (not rule.chunk or key_place // rule.chunk == place // rule.chunk)
            ]
            mask[query, seen] = True
    return mask


def differs(attend, rule, device, dtype):
    layout = AttentionLayout.of(LENGTHS, PARENTS, two_way=SPANS).to(device)

    def dense(*inputs):
        q, k, v = (tensor.transpose(0, 1) for tensor in inputs)
        mask = written_out(rule).to(device)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=rule.scale, enable_gqa=True).transpose(0, 1)

    return disagreement(functools.partial(attend, layout=layout, rule=rule), dense, SHAPES, device, dtype)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("backend", attention.BACKENDS)
def test_each_back_end_attends_to_the_right_keys(backend, rule, monkeypatch):
    if backend == "native" and (reason := slots.missing_requirement(backend, CPU)):
        pytest.skip(reason)
    monkeypatch.setattr(flex, "kernel", lambda: flex_attention.flex_attention)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    dtype = torch.float32 if backend in ("flex", "native", "sdpa", "reference") else torch.bfloat16
    with gpu_libraries.installed():
        assert differs(attention.BACKENDS[backend], RULES[rule], CPU, dtype) is None


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("backend", ["flash4", "flash3", "flash2", "cudnn", "varlen", "flex"])
def test_on_a_gpu(backend, rule):
    if reason := slots.missing_requirement(backend, CUDA):
        pytest.skip(reason)
    assert differs(attention.BACKENDS[backend], RULES[rule], CUDA, torch.bfloat16) is None


@pytest.mark.parametrize("rule", ["spans", "spans in a window"])
@pytest.mark.parametrize("backend", ["varlen", "sdpa"])
def test_a_call_for_each_span_gives_the_same(backend, rule, monkeypatch):
    monkeypatch.setattr(two_way, "MOST_COPIES", 0)
    with gpu_libraries.installed():
        assert differs(attention.BACKENDS[backend], RULES[rule], CPU, torch.bfloat16) is None


def test_memory_is_linear_in_the_number_of_images():
    def saved_bytes(images):
        layout = AttentionLayout.of([8 * images], two_way=[range(8 * n + 1, 8 * n + 8) for n in range(images)])
        inputs = [torch.randn(8 * images, 2, 16, requires_grad=True) for _ in range(3)]
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
            attention.sdpa(*inputs, layout, RULES["spans"])
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}.values())

    assert saved_bytes(80) < 2.2 * saved_bytes(40)


@pytest.mark.parametrize("rule", RULES)
def test_qk_clip_sees_the_same_logits(rule, monkeypatch):
    monkeypatch.setattr(max_logits, "CHUNK_LOGITS", 32 * 163 * 5)
    query, key = torch.randn(2, sum(LENGTHS), 32, 4)
    logits = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~written_out(RULES[rule]), -torch.inf)
    found = max_logits.reference(query, key, AttentionLayout.of(LENGTHS, PARENTS, two_way=SPANS), RULES[rule])
    torch.testing.assert_close(found, 0.3 * logits.amax((1, 2)))


def test_a_pack_places_spans_in_shared_prefixes_and_in_every_slice():
    image = Media("image", ("a.png",), "ab" * 16, length=8, start=2, two_way=((1, 4), (5, 7)))
    assert Media.of(*json.loads(json.dumps(dataclasses.astuple(image)))) == image
    samples = [
        dataclasses.replace(Sample.from_labels([*range(11), last, last], np.arange(13) > 11), media=(image,))
        for last in (20, 21)
    ]
    own = (range(3, 6), range(7, 9))
    assert Pack.of([samples]).layout.two_way == (*own, range(16, 19), range(20, 22))
    for part in range(2):
        layout = Pack.of([samples], part, 2, share=True).layout
        assert layout.two_way == own
        assert layout.ahead.tolist() == [0, 0, 0, 2, 1, 0, 0, 1] + [0] * 8
