"""Images, video and sound, from what a row says to what the model is given."""

import base64
import functools
import http.server
import io
import json
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

import plain_media
import tiny
import tiny_media
import treadle
from tiny_media import row
from treadle.cli import app
from treadle.data.media import decoders
from treadle.recipe.sections.media import MediaSettings
from treadle.training.inputs.run_data import RunData


@pytest.fixture
def read(tiny_model, media, tmp_path):
    def run(rows, family="qwen3_vl", limits=None, **data):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        sections = {"data": {"train": path, "workers": 0} | data, "media": {"dir": media} | (limits or {})}
        return RunData.read(treadle.load_recipe({"model": {"name": tiny_model(family)}} | sections))

    return run


@pytest.fixture
def served(media):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=media)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_way_of_giving_an_image_gives_the_processors_own_inputs(read, media, served, tiny_model, tmp_path):

    def asked(part, **columns):
        return row([part, {"type": "text", "text": "What?"}], "Noise", **columns)

    raw = (media / "wide.png").read_bytes()
    encoded, usual = base64.b64encode(raw).decode(), row("<image>What?", "Noise", images=["wide.png"])
    shutil.copy(media / "wide.png", tmp_path / "beside.png")
    rows = [
        *(usual | {"images": one} for one in (["wide.png"], "beside.png", str(media / "wide.png"))),
        *(usual | {"images": [one]} for one in (f"{served}/wide.png", f"data:image/png;base64,{encoded}")),
        asked({"type": "image_url", "image_url": {"url": f"{served}/wide.png"}}),
        asked({"type": "image", "base64": encoded}),
        asked({"type": "image"}, images=["wide.png"]),
    ]
    pq.write_table(pa.Table.from_pylist([usual | {"images": [{"bytes": raw, "path": "x"}]}]), tmp_path / "a.parquet")
    expected = plain_media.encoded(tiny_model("qwen3_vl"), usual)
    for data in (read(rows), read(tmp_path / "a.parquet")):
        for sample in data.train.samples:
            assert sample.labels == expected["labels"][0].tolist()
            assert sample.tokens.tolist() == expected["input_ids"][0].tolist()
            assert np.array_equal(data.loader(sample.media[0]).inputs["pixel_values"], expected["pixel_values"])
    with pytest.raises(treadle.InputError, match=r"row 1: .*absent\.png cannot be fetched: HTTP Error 404"):
        read([usual | {"images": f"{served}/absent.png"}])


@pytest.fixture
def flaky(media, monkeypatch):
    """Serves an image. Each request first takes a fault from the list: a status, or "cut" for half of the body."""
    raw, faults = (media / "wide.png").read_bytes(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop(0) if faults else 200
            self.send_response(200 if fault == "cut" else fault)
            self.send_header("Content-Length", str(len(raw)))
            self.end_headers()
            self.wfile.write(raw[:-8] if fault == "cut" else raw)  # an image still decodes without its last bytes

    monkeypatch.setattr("treadle.data.media.downloads.WAITS", (0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/wide.png", faults
        server.shutdown()


@pytest.mark.parametrize("fault", ["cut", 503])
def test_a_failed_download_is_tried_again(read, flaky, media, fault):
    url, faults = flaky
    faults += [fault] * 2
    (sample,) = read([row("<image>", "a", images=[url])]).train.samples
    assert Path(sample.media[0].files[0]).read_bytes() == (media / "wide.png").read_bytes()
    faults += [fault] * 3
    with pytest.raises(treadle.InputError, match=r"row 1: .*cannot be fetched: (the download was cut short|.*503)"):
        read([row("<image>", "b", images=[url])])


def test_a_failed_download_is_not_cached(read, flaky, monkeypatch):
    url, faults = flaky

    def kept():
        return read([row("q", "a"), row("<image>", "a", images=[url])], bad_rows="drop").train.counts.kept

    faults += [404] * 2
    assert (kept(), kept()) == (1, 1)
    with monkeypatch.context() as as_a_rank:
        as_a_rank.setenv("WORLD_SIZE", "2")
        assert kept() == 1  # the ranks of one run drop the same rows
    assert kept() == 2
    faults += [404]
    assert kept() == 2


def test_a_process_decodes_what_a_thread_does(read):
    rows = tiny_media.rows("qwen2_5_omni")
    apart, here = (read(rows, "qwen2_5_omni", workers=workers) for workers in (1, 0))
    for one in here.train.samples[3].media:
        np.testing.assert_equal(apart.loader(one).inputs, here.loader(one).inputs)
    assert (len(apart.loader.workers._processes), len(here.loader.workers._processes)) == (1, 0)


@pytest.mark.parametrize(
    ("bad", "limits", "message"),
    [
        (row("<image>", "a", images=["absent.png"]), {}, r"there is no file .*absent\.png"),
        (row("<image>", "a", images=["tone.wav"]), {}, r"tone\.wav is not a readable image"),
        (row("<image>", "a", images=["cut.png"]), {}, r"cut\.png is not a readable image"),
        (row("<image>", "a", images=["huge.png"]), {}, r"huge\.png: it has 12,000 x 12,000 pixels"),
        (row("<video>", "a", videos=["list.m3u8"]), {}, r"list\.m3u8 is not a readable"),
        (row("<video>", "a", videos=["tone.wav"]), {}, "it has no picture"),
        (row("<audio>", "a", audios=["silent.mkv"]), {}, r"silent\.mkv has no sound"),
        (row("<audio>", "a", audios=["tone.wav"]), {"max_seconds": 1}, "it lasts over 1 seconds"),
        (row("<video>", "a", videos=["silent.mkv"]), {"max_seconds": 1}, "it lasts over 1 seconds"),
        (row("<audio>", "a", audios=["tone.wav"]), {"max_mb": 0.01}, r"larger than media\.max_mb"),
        (row("<image><image>", "a", images=["wide.png"]), {}, "2 <image> placeholders, but the row has 1 images"),
        (row("q", "<image>", images=["wide.png"]), {}, "an answer holds media"),
    ],
    ids=range(12),
)
def test_bad_media_are_named_by_file_and_row(read, media, tmp_path, bad, limits, message):
    (tmp_path / "cut.png").write_bytes((media / "wide.png").read_bytes()[:400])
    (tmp_path / "list.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{media}/silent.mkv\n")
    if "huge" in message:
        Image.new("1", (12_000, 12_000)).save(tmp_path / "huge.png")
    with pytest.raises(treadle.InputError, match=rf"rows\.jsonl, row 2: .*{message}"):
        read([row("q", "a"), bad], "qwen2_5_omni", limits)
    assert read([row("q", "a"), bad], "qwen2_5_omni", limits, bad_rows="drop").train.counts.kept == 1


def test_a_kind_that_the_model_does_not_take(read):
    with pytest.raises(treadle.InputError, match=r"row 1: has audio, and the model .* takes image and video"):
        read([row("<audio>", "a", audios=["tone.wav"])])


def test_an_image_that_changes_is_noticed(read, media, tmp_path):
    rows = [row("<image>", "a", images=[str(shutil.copy(media / "wide.png", tmp_path / "own.png"))])]
    before = read(rows)
    shutil.copy(media / "tall.png", tmp_path / "own.png")
    with pytest.raises(treadle.InputError, match=r"own\.png has changed since the rows were read"):
        before.loader(before.train.samples[0].media[0])
    assert len(read(rows).train.samples[0]) != len(before.train.samples[0])


def test_frames_have_their_own_times_and_limits(read, tmp_path):
    tiny_media.write_clip(tmp_path / "uneven.mkv", tiny_media.pixels(6, 8, 16), stamps=[0, 1, 2, 40, 70, 80])
    clip = decoders.decode_video(str(tmp_path / "uneven.mkv"), MediaSettings(max_frames=4))
    assert clip.times == pytest.approx([0, 0.2, 4, 4])
    assert np.array_equal(clip.frames, tiny_media.pixels(6, 8, 16)[[0, 2, 3, 3]])
    data = read([row("<video>", "a", videos=["uneven.mkv"])], limits={"max_frames": 4})
    assert re.findall(r"<([\d.]+) seconds>", data.encoder.tokenizer.decode(data.train.samples[0].tokens)) == [
        "0.1",
        "4.0",
    ]
    assert decoders.decode_video(str(tmp_path / "uneven.mkv"), MediaSettings(video_max_pixels=32)).frames.shape[
        1:3
    ] == (4, 8)


def test_a_list_of_frames_is_a_video(read):
    data = read([row("<video>", "a", videos=[["wide.png", "other.png"] * 2])], limits={"fps": 1})
    assert re.findall(r"<([\d.]+) seconds>", data.encoder.tokenizer.decode(data.train.samples[0].tokens)) == [
        "0.5",
        "2.5",
    ]


@pytest.mark.parametrize("rate", [8000, 44100])
def test_sound_is_resampled_and_its_channels_are_mixed(tmp_path, rate):
    tone = tiny_media.tone(1, rate)
    tiny_media.write_sound(tmp_path / "a.wav", np.stack([2 * tone, 0 * tone], 1), rate)
    heard = decoders.decode_audio(str(tmp_path / "a.wav"), 16000, 9)
    assert len(heard) == 16000
    np.testing.assert_allclose(heard[99:-99], tiny_media.tone(1)[99:-99] / 32768, atol=1e-3)


def test_a_picture_is_upright_opaque_and_within_its_limit(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGBA", (40, 10)).save(file := io.BytesIO(), "PNG", exif=exif)
    (tmp_path / "a.png").write_bytes(file.getvalue())
    picture = decoders.decode_image(str(tmp_path / "a.png"), 100)
    assert (picture.size, picture.getpixel((0, 0))) == ((5, 20), (255, 255, 255))


def test_truncation_never_cuts_a_medium(read):
    rows = [row("<image>", "a", "<image>", "b", images=["small.png", "wide.png"])]
    first, second = read(rows).train.samples[0].media
    for limit in (second.start + 1, second.end - 1):
        (cut,) = read(rows, max_length=limit, overlong="truncate").train.samples
        assert (len(cut), cut.media) == (second.start, (first,))
    assert read(rows, max_length=second.end, overlong="truncate").train.samples[0].media == (first, second)


def test_preview_shows_media_spans(tiny_model, media, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [row("See <image>!", "Yes", images=[str(media / "wide.png")])])
    recipe = {"model": {"name": str(tiny_model("qwen2_vl"))}, "data": {"train": str(rows), "workers": 0}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    shown, told = (CliRunner().invoke(app, ["preview", str(tmp_path / "r.yaml"), *more]) for more in ([], ["--json"]))
    assert "See <<image wide.png: 10 tokens>>!" in shown.stdout
    assert json.loads(told.stdout)["samples"][0]["media"][0]["start"] == len("_user\nSee ")
