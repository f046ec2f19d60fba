"""Tables as spreadsheets save them, Arrow files, `dataset_info.json` and the hub."""

import csv
import gzip
import hashlib
import io
import itertools
import json
import pickle
import re
import shutil
import time
from types import SimpleNamespace

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.utils import _http
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import treadle
from treadle.data.readers import hub_files, reader
from treadle.data.readers.reader import Reader
from treadle.runtime.errors import InputError
from treadle.training.inputs.hub_listings import shared_hub_listings
from treadle.training.inputs.run_data import RunData

SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
CELLS = [["007", "NA"], ['Say "thé"; now,\tplease', "one\ntwo"], ["1.50", "茶"]]
ROWS = [{"instruction": question, "output": answer} for question, answer in CELLS]


def table(*above, header=("instruction", "output"), rows=CELLS, encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([*above, header, *rows])
    return text.getvalue().encode(encoding)


@pytest.fixture
def saved(run, tmp_path):
    def read(raw, name="rows.csv", **more):
        (tmp_path / name).write_bytes(raw)
        return run(tmp_path / name, **more)

    return read


SAVED = {
    "plain": table(),
    "excel": table(encoding="utf-8-sig", lineterminator="\r\n"),
    "unicode text": table(encoding="utf-16", delimiter="\t", lineterminator="\r\n"),
    "semicolons": table(delimiter=";", quoting=csv.QUOTE_ALL),
    "declared": b"sep=|\n" + table(delimiter="|"),
    "spelling": table(header=(" Instruction", "OUTPUT ")),
    "empty rows": table([], rows=[[], CELLS[0], ["", ""], *CELLS[1:], [" ", ""]]),
    "title": table(["Orders of May"], []),
    "padded title": table(["Orders of May", ""], ["", ""], delimiter=";"),
    "empty columns": table(header=("instruction", "output", ""), rows=[[*row, ""] for row in CELLS]),
    "joined": table(rows=CELLS[:1], encoding="utf-8-sig") + table(rows=CELLS[1:], encoding="utf-8-sig"),
    "typed": 'instruction, output\n007, NA\n"Say ""thé""; now,\tplease", "one\ntwo"\n1.50,  茶\n'.encode(),
    "typed below": 'instruction,output\n007, "NA"\n"Say ""thé""; now,\tplease", "one\ntwo"\n1.50,茶\n'.encode(),
    "aligned": 'instruction | output\n007   | NA\n"Say ""thé""; now,\tplease"| "one\ntwo"\n1.50  | 茶 \n'.encode(),
    "gzip": gzip.compress(table()),
}


@pytest.mark.parametrize("how", SAVED)
def test_any_usual_way_of_saving_a_table_gives_the_same_tokens(run, saved, how):
    result = saved(SAVED[how])
    assert result.pairs == run(ROWS).pairs
    assert ('below the title "Orders of May"' in result.prepared.summary()[1]) == ("title" in how)


def cells(tmp_path, raw, name):
    (tmp_path / name).write_bytes(raw)
    return [list(row.values()) for _, row in Reader(str(tmp_path / name), frozenset(ROWS[0]))]


def test_a_space_after_a_comma_is_not_text(run, samples):
    expected = run([{"instruction": "Say hi", "output": "Hello there"}])
    assert run(samples / "cases" / "space_after_comma.csv").pairs == expected.pairs


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("header", [("instruction", "output"), (" instruction ", " output ")])
def test_spaces_and_lines_that_a_writer_put_in_a_cell_are_text(tmp_path, header, delimiter):
    rows = [["a ", " b"], ["c", ' "d"'], ["f()", "def f():\n\treturn 1"], ["Hello, Ann\nBye", "e"], ["g", "h"]]
    assert cells(tmp_path, table(header=header, rows=rows, delimiter=delimiter), "rows.csv") == rows


@pytest.mark.parametrize(("delimiter", "name"), [(b"\t", "rows.tsv"), (b",", "rows.csv")])
def test_stray_quotes_do_not_join_rows(tmp_path, samples, delimiter, name):
    raw = (samples / "cases" / "stray_quote.tsv").read_bytes().replace(b"\t", delimiter)
    with pytest.raises(InputError, match=r"row 2: a quote opens here and closes 2 lines later"):
        cells(tmp_path, raw, name)
    several = raw.replace(b'"Open quote', b'"""Open quote"').replace(b'Size is 5"', b'"Size is 5"""')
    assert cells(tmp_path, several, name) == [['"Open quote', "A"], ["Second", "B"], ['Size is 5"', "C"]]
    assert len(cells(tmp_path, raw.replace(b"C", b'"C"'), name)) == 1


@pytest.mark.parametrize(
    "raw",
    [
        b'system\tinstruction\toutput\n\t"Open\tA\n\tSecond\tB\n\tSize 5"\tC\n',
        b'system\tinstruction\toutput\ns\t"Open\tA\n\tSize 5"\tC\n',
        b'instruction\toutput\n"Open\tA\nSecond\t\tB\nThird\nSize 5"\tC\n',
        b'instruction\toutput\n"Open\tA\nSecond ""x""\tB\nSize 5"\tC\n',
        b'system,instruction,output\n,"Open,A\n,Second,,B\n,Size 5",C\n',
    ],
    ids=range(5),
)
def test_stray_quotes_are_found_whatever_lies_between_them(tmp_path, raw):
    with pytest.raises(InputError, match="row 2: a quote opens here"):
        cells(tmp_path, raw, "rows.csv")
    several = raw.replace(b'"Open', b'"""Open"').replace(b'Size 5"', b'"Size 5"""')
    (tmp_path / "rows.csv").write_bytes(several)
    assert len(list(Reader(str(tmp_path / "rows.csv")))) == raw.count(b"\n") - 1


@pytest.mark.parametrize(
    "raw",
    [
        b'ticket\ttriage\nHi\t"Hello\nthere"\nYo\tHey\n',
        b"What is the question?\tIdeal reply (short)\nHi\tHo\nYo\tHey\n",
    ],
    ids=["lines in a cell", "long names"],
)
def test_a_table_with_unknown_columns_is_not_trained_as_documents(saved, raw):
    with pytest.raises(InputError, match=r"looks like a table.*name it \.tsv"):
        saved(raw, "rows.txt")
    columns = dict(zip(["user", "assistant"], raw.decode().splitlines()[0].split("\t"), strict=True))
    assert saved(raw, "rows.tsv", columns=columns).supervised[1] == ["Hey<|im_end|>"]


def test_a_table_in_a_text_file_is_read_as_a_table(run, saved, samples):
    assert run(samples / "cases" / "excel_tabs.txt").pairs == run([{"instruction": "Hi", "output": "Hello"}]).pairs
    for how in ("plain", "unicode text", "semicolons", "title"):
        assert saved(SAVED[how], "rows.txt").pairs == run(ROWS).pairs
    assert saved(json.dumps(ROWS, indent=2).encode(), "rows.txt").pairs == run(ROWS).pairs

    unknown, columns = b"Frage\tAntwort\nHi\tHallo\n", {"user": "Frage", "assistant": "Antwort"}
    with pytest.raises(InputError, match=r'looks like a table with the columns "Frage", "Antwort".*name it \.tsv'):
        saved(unknown, "rows.txt")
    assert saved(unknown, "rows.tsv", columns=columns).pairs == saved(unknown, "rows.txt", columns=columns).pairs


def test_lines_of_prose_stay_documents(saved):
    for lines in (["Well, text", "One, two"], ["It rains.\tIl pleut.", "Hi\tSalut"], ["text", "a,b"]):
        assert saved("\n".join(lines).encode(), "rows.txt").texts == [line + "<|im_end|>" for line in lines]


def test_leading_spaces_take_linear_time(saved):
    saved(table())
    began = time.process_time()
    saved(table(header=("prompt", "completion"), rows=[["a", " " * 100_000 + "b"]]), max_length=8192)
    assert time.process_time() - began < 5  # half a minute, if quadratic


LATE_SPACE = b"instruction,output\n" + b"a,b\n" * 50


@pytest.mark.parametrize(
    ("raw", "message", "mended"),
    [
        (b"instruction,output\na,b\nc,d,e\n", 'row 3: has 3 cells, but .* 2, in the line "c,d,e"', (b"d,e", b'"d,e"')),
        (b'instruction,output\na,b\n"c,d\ne,f\n', "row 3: not valid CSV.*a quote opens", (b'"c', b'"""c"')),
        (b"instruction,output,Output\na,b,c\n", 'row 1: the header names the column "output" twice', (b"Out", b"x")),
        (table(rows=[["thé", "a"]], encoding="cp1252"), "row 2: .*save the file as UTF-8", (b"\xe9", "é".encode())),
        (LATE_SPACE + b'c, "d"\n', "row 52: has a space before a cell's opening quote", (b' "', b'"')),
        (b"PK\x03\x04", "a zip or Excel file", (b"PK\x03\x04", table())),
    ],
    ids=range(6),
)
def test_a_table_that_could_be_misread_is_refused(saved, raw, message, mended):
    with pytest.raises(InputError, match=rf"rows\.csv.*{message}"):
        saved(raw)
    assert saved(raw.replace(*mended)).pairs


def test_a_table_with_unknown_columns_needs_a_mapping(saved):
    with pytest.raises(InputError, match=r"rows\.csv.*Its columns are: a, b"):
        saved(b"a,b\nc,d\n")
    assert saved(b"a,b\nc,d\n", columns={"user": "a", "assistant": "b"}).supervised == [["d<|im_end|>"]]


@pytest.mark.parametrize("kind", ["jsonl", "json", "txt", "csv", "parquet", "arrow", "stream.arrow"])
@pytest.mark.parametrize("large", ["a\n" * 160, "a" * 5000], ids=["two cells", "far over"])
def test_a_row_has_a_largest_size(saved, monkeypatch, kind, large):
    for name in ("treadle.data.readers.reader", "treadle.data.readers.columnar"):
        monkeypatch.setattr(f"{name}.MAX_ROW", 500)
    rows = [{"instruction": "a", "output": "茶" * 70}, {"instruction": large, "output": large}]
    with pytest.raises(InputError, match=r"row [123]( or one of the next 1)?: over .* the limit for a row; split it"):
        saved(written(rows, kind), f"rows.{kind}", bad_rows="drop")
    assert saved(written([rows[0]] * 9, kind), f"rows.{kind}").prepared.counts.kept == 9


def test_the_size_of_an_arrow_row_counts_all_that_it_nests(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.data.readers.columnar.MAX_ROW", 500)
    for large in ([{"content": "a" * 300}] * 2, [{"bytes": bytes(600)}], [[1] * 300] * 2):
        (path := tmp_path / "rows.arrow").write_bytes(written([{"x": large[:0]}, {"x": large}], "arrow"))
        with pytest.raises(InputError, match="row 2: over"):
            list(Reader(str(path)))
    path.write_bytes(written([{"text": "茶" * 400}], "arrow"))
    assert list(Reader(str(path))) == [(1, {"text": "茶" * 400})]


def written(rows, kind):
    file, whole = io.BytesIO(), pa.Table.from_pylist(rows)
    if kind == "parquet":
        pq.write_table(whole, file, row_group_size=2)
    elif kind in ("arrow", "stream.arrow"):
        with (pa.ipc.new_file if kind == "arrow" else pa.ipc.new_stream)(file, whole.schema) as writer:
            writer.write_table(whole, max_chunksize=2)
    elif kind == "csv":
        return table(rows=[[row["instruction"], row["output"]] for row in rows], encoding="utf-16")
    else:
        text = json.dumps(rows, indent=1) if kind == "json" else "\r\n".join(map(json.dumps, rows))
        return gzip.compress(text.encode()) if kind.endswith("gz") else text.encode()
    return file.getvalue()


KINDS = st.sampled_from(["jsonl", "json", "jsonl.gz", "csv", "parquet", "arrow", "stream.arrow"])
TEXTS = st.text('a é茶,;"\n{', max_size=9).map("x{}".format)
TABLES = st.lists(st.fixed_dictionaries({"instruction": TEXTS, "output": TEXTS}), min_size=1, max_size=7)


@settings(SEEDED, max_examples=100)
@given(rows=TABLES, kind=KINDS, taken=st.integers(1, 7))
def test_a_reader_gives_every_row_once_also_from_where_another_stopped(tmp_path, monkeypatch, rows, kind, taken):
    monkeypatch.setattr(reader, "CHUNK", 50)
    (path := tmp_path / f"rows.{kind}").write_bytes(written(rows, kind))
    wanted = frozenset(rows[0])
    whole = list(Reader(str(path), wanted))
    assert [row for _, row in whole] == rows
    coming = iter(first := Reader(str(path), wanted))
    before = list(itertools.islice(coming, min(taken, len(rows))))
    assert before + list(Reader(str(path), wanted, json.loads(json.dumps(first.mark)))) == whole


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize(
    ("kind", "text", "marks"),
    [
        ("jsonl", '{"text": "é"}\r\n{"text": "茶"}\r\n', {"8": [1, 19, 0], "16": [1, 32, 0], "32": [1, 64, 0]}),
        ("json", '[{"text": "é"},{"text": "茶"}]', {"8": [1, 0, 15], "16": [1, 0, 15], "32": [1, 0, 15]}),
        ("csv", "text\r\né\r\n茶\r\n", {"8": [2, 13, 0], "16": [2, 20, 0], "32": [2, 40, 0]}),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_a_format_1_position_resumes_in_a_file_with_a_byte_order_mark(tmp_path, encoding, kind, text, marks):
    """The marks are those that the release with format 1 gave after the first row."""
    (path := tmp_path / f"rows.{kind}").write_bytes(f"\ufeff{text}".encode(encoding))
    mark = marks[encoding.split("-")[1]]
    assert list(Reader(str(path), frozenset(["text"]), mark)) == [(mark[0] + 1, {"text": "茶"})]


@settings(SEEDED, max_examples=200)
@given(rows=TABLES, kind=KINDS, at=st.floats(0, 1), junk=st.binary(max_size=4), cut=st.booleans())
@example(rows=[{"instruction": "x", "output": "x"}], kind="parquet", at=0.5703125, junk=b"\0", cut=False)
def test_a_damaged_file_gives_an_account_or_a_clear_error(saved, rows, kind, at, junk, cut):
    at = int(at * len(raw := written(rows, kind)))
    try:
        prepared = saved(raw[:at] + junk + raw[at + len(junk) :] * (not cut), f"rows.{kind}", bad_rows="drop").prepared
    except InputError as error:
        assert all(line.isprintable() for line in str(error).split("\n"))
        assert f"rows.{kind}" in str(error)
    else:
        assert prepared.counts.read == len(set(prepared.samples.rows)) + sum(prepared.counts.dropped.values())


def test_arrow_does_not_give_one_call_the_keys_of_another(run, saved, chat, byte_model, real_templates):
    model = byte_model(real_templates["qwen2_5"])
    rows = [chat("q", {"content": "", "tool_calls": [{"name": "f", "arguments": a}]}) for a in ({"a": 1}, {"b": "x"})]
    assert saved(written(rows, "parquet"), "rows.parquet", model=model).pairs == run(rows, model).pairs


def test_a_folder_from_save_to_disk(run, tmp_path):
    parts = {"train": datasets.Dataset.from_list(ROWS[:2]), "test": datasets.Dataset.from_list(ROWS[2:])}
    datasets.DatasetDict(parts).save_to_disk(folder := tmp_path / "set")
    expected = run(ROWS).pairs
    assert run(folder).pairs == run(folder / "train").pairs == expected[:2]
    assert run(folder, train=[{"path": folder, "split": "test"}]).pairs == expected[2:]


def test_entries_of_a_dataset_info(run, samples, tmp_path):
    def entry(info, name):
        return run(info, train=[{"path": info, "subset": name}])

    for name in ("alpaca", "sharegpt", "messages"):
        assert entry(samples / "dataset_info.json", f"sample_{name}").pairs == run(samples / "messages.jsonl").pairs
    assert entry(samples / "dataset_info.json", "sample_text").pairs == run(samples / "text.txt").pairs

    turns = [{"who": "customer", "said": "Hi"}, {"who": "clerk", "said": "Ho"}]
    (tmp_path / "own.json").write_text(json.dumps([{"talk": turns}]))
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "customer", "assistant_tag": "clerk"}
    own = {"file_name": "own.json", "formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": tags}
    (info := tmp_path / "dataset_info.json").write_text(json.dumps({"own": own, "far": {"ms_hub_url": "a/b"}}))
    assert entry(info, "own").supervised == run(tmp_path / "own.json").supervised == [["Ho<|im_end|>"]]
    with pytest.raises(InputError, match="ms_hub_url"):
        entry(info, "far")


@pytest.fixture
def mock_hub(smol, tmp_path, monkeypatch):
    """One data set, behind the hub's own client. No request leaves the process."""
    files = {
        "README.md": b"---\nlicense: mit\n---\n",
        "data/train-00000-of-00002.parquet": written(ROWS[:2], "parquet"),
        "data/train-00001-of-00002.parquet": written(ROWS[2:], "parquet"),
        "data/test-00000-of-00001.parquet": written(ROWS[1:2], "parquet"),
    }
    commit, web = "1" * 40, getattr(_http, "httpx2", None) or _http.httpx
    entries = [{"type": "file", "path": path, "size": len(raw), "oid": "2" * 40} for path, raw in files.items()]
    entries.append({"type": "directory", "path": "data", "oid": "3" * 40})

    hub = SimpleNamespace(online=True, lists_whole_tree=True, asked=[])

    def answer(request):
        path = request.url.path
        hub.asked.append(path)
        if not hub.online:
            raise web.ConnectError("Name or service not known")
        if "shop/orders" not in path:
            return web.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if (name := re.search("/resolve/[^/]+/(.*)", path)) and (raw := files.get(name[1])):
            facts = {"ETag": hashlib.sha1(raw).hexdigest(), "X-Repo-Commit": commit}
            low, high = map(int, re.findall(r"\d+", request.headers.get("range", f"0-{len(raw)}")))
            return web.Response(200, headers=facts, content=raw[low : high + 1])
        if "/paths-info/" in path:
            return web.Response(200, json=[e for e in entries if e["path"].split("/")[-1] in request.read().decode()])
        if tree := re.search("/tree/[^/]+/?(.*)", path):
            deep = request.url.params.get("recursive", "").lower() == "true"
            if deep and not tree[1] and not hub.lists_whole_tree:
                return web.Response(404)
            inside = [e for e in entries if e["path"].rpartition("/")[0] == tree[1] or (deep and not tree[1])]
            return web.Response(200, json=inside)
        if re.fullmatch("/api/datasets/shop/orders(/revision/.*)?", path):
            return web.Response(200, json={"id": "shop/orders", "sha": commit})
        return web.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    huggingface_hub.set_client_factory(lambda: web.Client(transport=web.MockTransport(answer)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_a_hub_data_set_whole_sliced_and_streamed(run, mock_hub, smol, tmp_path):
    def hub(**file):
        return run(tmp_path, train=[{"path": "shop/orders"} | file]).pairs

    expected = run(ROWS).pairs
    assert hub() == expected
    assert hub(split="test") == hub(split="train[1:2]") == hub(split="train[34%:-1]") == expected[1:2]
    with pytest.raises(InputError, match=r"give shop/orders a split.*train, test"):
        hub(split="dev")
    with pytest.raises(InputError, match="shop/absent is no file, and the hub did not give it"):
        hub(path="shop/absent")

    data = {"train": "shop/orders", "stream": True, "shuffle": False}
    recipe = treadle.load_recipe({"model": {"name": smol}, "data": data, "batch": {"rows": 3}, "train": {"steps": 1}})
    step = next(RunData.read(recipe).source(recipe).steps(None))
    assert [sample.tokens.tolist() for sample in step.samples] == [ids for ids, _ in expected]


@pytest.mark.parametrize("stream", [False, True])
def test_only_rank_0_lists_a_hub_data_set(stream, mock_hub, smol):
    data = {"train": "shop/orders", "eval": [{"path": "shop/orders", "split": "test"}], "stream": stream}
    recipe = treadle.load_recipe({"model": {"name": smol}, "data": data, "train": {"steps": 1}})
    sent = []

    def on_rank0(work):
        if not sent:
            sent.append(pickle.dumps(work()))
        return pickle.loads(sent[0])

    def listings_of_next_rank():
        huggingface_hub.HfFileSystem.clear_instance_cache()
        mock_hub.asked.clear()
        with shared_hub_listings(recipe, SimpleNamespace(world=2, on_rank0=on_rank0)):
            assert next(RunData.read(recipe).source(recipe).steps(None)).samples
        return [path for path in mock_hub.asked if "/tree/" in path or "/paths-info/" in path]

    assert listings_of_next_rank()
    assert not listings_of_next_rank()


def test_a_hub_split_cannot_be_both_trained_on_and_held_out(mock_hub, smol):
    def read(split):
        data = {"train": "shop/orders", "stream": True, "eval": {"path": "shop/orders", "split": split}}
        return RunData.read(treadle.load_recipe({"model": {"name": smol}, "data": data, "train": {"steps": 1}}))

    with pytest.raises(InputError, match=r"is in data\.train too"):
        read("train[:1]")
    assert len(read("test").held_out.samples) == 1


def test_a_half_filled_cache_does_not_pass_for_a_whole_data_set(mock_hub):
    files = [hub_files.HubFile("shop/orders", "1" * 40, f"data/train-0000{n}-of-00002.parquet") for n in range(2)]
    huggingface_hub.hf_hub_download("shop/orders", files[0].name, repo_type="dataset")
    mock_hub.lists_whole_tree = False
    assert [len(list(Reader(path))) for path in hub_files._download(files)] == [2, len(ROWS) - 2]


def test_downloaded_files_are_found_without_listing_the_repository(mock_hub, monkeypatch):
    files = [hub_files.HubFile("shop/orders", "1" * 40, "data/test-00000-of-00001.parquet")]
    hub_files._download(files)
    monkeypatch.setattr(_http.get_session(), "send", lambda request, **_: pytest.fail(f"asked for {request.url}"))
    assert hub_files._download(files) == [str(files[0].cached())]


def test_a_downloaded_hub_data_set_is_read_offline(run, mock_hub, tmp_path):
    def hub(**file):
        return run(tmp_path, train=[{"path": "shop/orders"} | file]).pairs

    mock_hub.online = False
    with pytest.raises(InputError, match=r"hub cannot be reached.*has not been downloaded.*once with a network"):
        hub()
    mock_hub.online = True
    expected = hub()
    mock_hub.online = False
    assert hub() == expected
    with pytest.raises(InputError, match=r"data/test-00000-of-00001\.parquet has not been downloaded"):
        hub(split="test")

    shutil.rmtree(tmp_path / "cache")  # as if another program had downloaded it
    assert hub() == expected
    next((tmp_path / "hub").glob("*/snapshots/*/data/train-00001*")).unlink()
    with pytest.raises(InputError, match="some of its shards have not been downloaded"):
        hub()
