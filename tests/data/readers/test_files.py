"""Paths, encodings and broken files."""

import gzip
import hashlib
import json
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from treadle.runtime.errors import InputError

TEXTS = ["thé 茶 🍵", "one\u2028line\x85only", "last"]
LINES = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]
ARRAY = json.dumps([{"text": text} for text in TEXTS], ensure_ascii=False, indent=2)
GOOD = b'{"text": "fine"}\n'


@pytest.mark.parametrize(
    "raw",
    [
        "\n".join(LINES).encode(),
        "\r\n".join(LINES).encode("utf-8-sig"),
        "\r".join(LINES).encode(),
        ("\n \n" + "\n\n\t\n".join(LINES) + "\n\n").encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        "\r\n".join(LINES).encode("utf-16"),
        ("\ufeff" + "\n".join(LINES)).encode("utf-16-be"),
        "\n".join(LINES).encode("utf-32"),
        ARRAY.encode(),
        ARRAY.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(ARRAY.encode("utf-8-sig")),
        "\n".join(LINES).replace('"text"', '" Text"').encode(),
    ],
    ids=range(12),
)
def test_any_usual_way_of_saving_gives_the_same_rows(run, raw):
    assert run(raw).texts == [text + "<|im_end|>" for text in TEXTS]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "not valid JSON: Extra data"),
        (b'"text"', "should be a JSON object"),
        (b'{"text": "a", "text": "b"}', 'the key "text" is given twice'),
        (b'{"text": "a", "more": [{"x": 1, "x": 2}]}', 'the key "x" is given twice'),
        (b'{"text": "th\xe9"}', "save the file as UTF-8"),
        (b'{"text": "\\ud83c"}', "lone surrogate"),
        (b'{"text": NaN}', "should be text, not NaN"),
        (b'{"text": "a", "x": ' + b"[" * 70 + b"1" + b"]" * 70 + b"}", "nested more than 64"),
        (b'{"text": ' + b"[" * 100_000, "nested more than 64"),
        (b'{"text": "a", "x": ' + b"9" * 5000 + b"}", "too many digits"),
    ],
    ids=range(11),
)
def test_a_broken_line_is_named_or_counted(run, line, reason):
    raw = GOOD + b"\n" + line + b"\n" + GOOD
    with pytest.raises(InputError, match=rf"rows\.jsonl, row 3: .*{reason}"):
        run(raw)
    prepared = run(raw, bad_rows="drop").prepared
    assert (prepared.counts.read, prepared.counts.kept) == (3, 2)
    assert any("rows.jsonl, row 3: " in line and reason in line for line in prepared.summary())


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "no sample remains of 0 rows"),
        (b"[]", "no sample remains of 0 rows"),
        (b"question,answer\na,b\n", "row 1: not valid JSON"),
        (b'[{"text": "a"}, {"text": }]', "row 2: not valid JSON"),
        (b'[{"text": "a"}, {"text": "b"}', "row 2: not valid JSON"),
        (b'[{"text": "a"}]\n[{"text": "b"}]', "more follows the closing"),
        (b'{\n  "text": "a"\n}\n', "spans several lines"),
        (gzip.compress(GOOD * 9)[:-9], "Compressed file ended"),
        (b"PAR1\x15\x04", "Parquet"),
        (GOOD.decode().encode("utf-16-le"), "UTF-16 without a byte order mark"),
    ],
    ids=range(10),
)
def test_a_broken_file_stops_even_if_bad_rows_may_be_dropped(run, raw, message):
    with pytest.raises(InputError, match=message):
        run(raw, bad_rows="drop")


def test_folders_and_globs_are_read_in_order_of_name(run, tmp_path):
    folder = tmp_path / "set [1]"
    folder.mkdir()
    for name in ["b.jsonl", "a.json", "c.jsonl", ".hidden.jsonl", "README.txt", "dataset_info.json"]:
        (folder / name).write_text(json.dumps({"text": name}))
    assert run(folder).texts == ["a.json<|im_end|>", "b.jsonl<|im_end|>", "c.jsonl<|im_end|>"]
    digests = run(folder, train=[folder / "c.jsonl", folder / "[ab].*"]).prepared.digests
    files = [folder / name for name in ["c.jsonl", "a.json", "b.jsonl"]]
    assert list(digests.items()) == [(str(file), hashlib.sha256(file.read_bytes()).hexdigest()) for file in files]
    (folder / "d.xlsx").touch()
    with pytest.raises(InputError, match=r"d\.xlsx is a \.xlsx file"):
        run(folder)


def test_a_wrong_path_is_refused_before_heavy_imports(tmp_path):
    (tmp_path / "r.yaml").write_text("model: {name: a/b}\ndata: {train: 'none*.jsonl'}")
    code = (
        "import sys; from treadle.cli import main\n"
        "try: main(sys.argv[1:])\n"
        "finally: print({'torch', 'transformers', 'numpy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code, "preview", tmp_path / "r.yaml"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "set()\n")
    assert "data.train: no file matches" in done.stderr


KEYS = "messages role content weight tool_calls tools function name arguments type text prompt completion system"
WORDS = st.sampled_from([*KEYS.split(), "input_ids", "labels", "position_ids", "user", "assistant", "tool", "</think>"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
ROLES = st.sampled_from(["system", "user", "assistant", "tool"])
EXTRA = st.dictionaries(WORDS, VALUES, max_size=1)
MESSAGES = st.builds(lambda role, text, more: {"role": role, "content": text} | more, ROLES, WORDS | st.text(), EXTRA)
SHAPES = st.fixed_dictionaries({"messages": st.lists(MESSAGES, max_size=4)}) | st.fixed_dictionaries(
    {"input_ids": st.lists(st.integers(-1, 300), max_size=4)}
)
ROWS = st.builds(dict.__or__, SHAPES | st.just({}), st.dictionaries(WORDS, VALUES, max_size=2))
FILES = st.lists(ROWS, max_size=3).map(lambda rows: "\n".join(map(json.dumps, rows)).encode())
DAMAGED = st.builds(lambda raw, at, junk: raw[:at] + junk + raw[at + 1 :], FILES, st.integers(0, 80), st.binary())


@seed(0)
@settings(max_examples=400, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(raw=st.binary() | FILES | DAMAGED, bad_rows=st.sampled_from(["error", "drop"]))
def test_any_bytes_give_rows_or_a_clear_error(run, raw, bad_rows):
    try:
        prepared = run(raw, bad_rows=bad_rows).prepared
    except InputError as error:
        assert all(line.isprintable() for line in str(error).split("\n"))
        assert "rows.jsonl" in str(error)
    else:
        assert prepared.samples
        assert all(sample.trained for sample in prepared.samples)
