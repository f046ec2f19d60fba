import json
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from treadle import InputError
from treadle.models.weights import storage


@pytest.fixture
def path(tmp_path):
    """A file with every dtype, whose order on disk is not that of the keys."""
    values = torch.randn(5, 3, 7, generator=torch.Generator().manual_seed(0)) * 9
    tensors = {name: values.to(dtype, copy=True) for name, dtype in storage.DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4), "also_empty": torch.zeros(3, 0)}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def lengthen_header(path, padding):
    """Early writers did not pad the header, so their tensors start at any byte."""
    content = path.read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header = content[8 : 8 + length] + b" " * padding
    path.write_bytes(struct.pack("<Q", len(header)) + header + content[8 + length :])


@pytest.mark.parametrize("padding", [0, 3])
def test_entries_read_as_the_library_reads_them(path, padding):
    expected = {key: tensor.clone() for key, tensor in load_file(path).items()}
    lengthen_header(path, padding)
    entries, _ = storage.read_header(path)
    assert [entry.key for entry in entries] == sorted(expected)
    for entry in entries:
        whole = expected[entry.key]
        part = (slice(1, 4), slice(0, 2))[: whole.ndim]
        assert entry.read().dtype == whole.dtype
        assert torch.equal(entry.read().double(), whole.double())
        assert torch.equal(entry.read(part).double(), whole[part].double())


def test_a_read_neither_parses_the_header_nor_changes_the_file(path, monkeypatch):
    before = path.read_bytes()
    entry = next(entry for entry in storage.read_header(path)[0] if entry.key == "F32")
    monkeypatch.delattr(storage, "safe_open")
    entry.read().zero_()
    assert entry.read().any()
    assert path.read_bytes() == before


def test_an_entry_finds_its_tensor_in_a_file_that_was_saved_again(path):
    entries = {entry.key: entry for entry in storage.read_header(path)[0]}
    tensors = {key: entry.read().clone() for key, entry in entries.items()}
    save_file(tensors | {"F16": torch.zeros(2)}, path, metadata={"saved": "again"})
    assert torch.equal(entries["F32"].read(), tensors["F32"])
    with pytest.raises(InputError, match="was replaced while it was in use, and no longer has the same F16"):
        entries["F16"].read()


@pytest.mark.parametrize("offsets", [([0, 4], [8, 12]), ([0, 4], [4, 8]), ([4, 8], [8, 12])])
def test_a_file_with_a_gap_is_refused(tmp_path, offsets):
    tensors = {str(span): {"dtype": "F32", "shape": [1], "data_offsets": span} for span in offsets}
    header = json.dumps(tensors).encode()
    (tmp_path / "gap").write_bytes(struct.pack("<Q", len(header)) + header + bytes(12))
    with pytest.raises(InputError, match="not a readable safetensors file"):
        storage.read_header(tmp_path / "gap")
