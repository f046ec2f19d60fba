"""What is special about the processors, tokenizers and templates of recent families."""

import json
import shutil
from importlib.resources import files

import numpy as np
import pytest
import torch
from transformers import AutoProcessor
from transformers.utils.import_utils import BACKENDS_MAPPING

import plain_media
import tiny
import tiny_media
import treadle
from tiny_media import row
from treadle.training.inputs.run_data import RunData


@pytest.fixture
def read(media, tmp_path):
    def run(folder, rows, limits=None):
        data = {"train": tiny.write_rows(tmp_path / "rows.jsonl", rows), "workers": 0, "max_length": 2048}
        sections = {"data": data, "media": {"dir": media} | (limits or {})}
        return RunData.read(treadle.load_recipe({"model": {"name": folder}} | sections))

    return run


@pytest.fixture
def copy_of(tiny_model, tmp_path):
    return lambda family: shutil.copytree(tiny_model(family), tmp_path / family)


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(
    ("family", "template"),
    [("gemma3", "gemma3"), ("gemma4", "gemma4"), ("lfm2_vl", "lfm2_2_5_vl"), ("mistral3", "mistral_medium_3_5")],
)
def test_real_templates_give_the_processors_own_tokens(family, template, read, copy_of):
    folder = copy_of(family)
    (folder / "chat_template.jinja").write_text((files("trl") / "chat_templates" / f"{template}.jinja").read_text())
    rows = [*tiny_media.rows(family), row("A<image><image>B", "Two", images=["wide.png", "tall.png"])]
    for sample, one in zip(read(folder, rows).train.samples, rows, strict=True):
        assert sample.tokens.tolist() == plain_media.encoded(folder, one)["input_ids"][0, : len(sample)].tolist()
        assert sample.trained


def test_each_frame_is_a_two_way_run_and_sound_is_none(read, tiny_model):
    data = read(tiny_model("gemma4"), [row("<video>", "A", videos=["loud.mkv"])])
    (sample,) = data.train.samples
    in_runs = [index for span in sample.media[0].two_way_spans for index in span]
    token_id = data.encoder.tokenizer.convert_tokens_to_ids
    assert len(sample.media[0].two_way) == 6
    assert in_runs == np.flatnonzero(sample.tokens == token_id("<|video|>")).tolist()
    assert token_id("<|audio|>") in sample.tokens


def test_a_sound_that_gemma_would_cut_is_refused(read, tiny_model, tmp_path):
    with pytest.raises(treadle.InputError, match=r"row 1: .*long\.wav.*over 30 seconds"):
        read(tiny_model("gemma4"), [row("<audio>", "A", audios=["long.wav"])])
    tiny_media.write_clip(tmp_path / "talk.mkv", tiny_media.pixels(4, 8, 16), tiny_media.tone(31))
    rows = [row("<video>", "A", videos=["talk.mkv"])]
    with pytest.raises(treadle.InputError, match=r"over 30 seconds.*media\.video_sound: false"):
        read(tiny_model("gemma4"), rows)
    assert read(tiny_model("gemma4"), rows, {"video_sound": False}).train.counts.kept == 1


def test_a_gemma_4_without_an_audio_tower_takes_a_video_without_its_sound(read, copy_of):
    folder = change_config(copy_of("gemma4"), audio_config=None)
    data = read(folder, [row("<video>", "A", videos=["loud.mkv"])])
    assert data.encoder.tokenizer.convert_tokens_to_ids("<|audio|>") not in data.train.samples[0].tokens
    with pytest.raises(treadle.InputError, match=r"has audio, and the model .* takes image and video"):
        read(folder, [row("<audio>", "A", audios=["tone.wav"])])


def test_an_image_of_one_token_is_refused_for_mistral(read, tiny_model):
    with pytest.raises(treadle.InputError, match=r"row 1: .*small\.png is too small"):
        read(tiny_model("mistral3"), [row("<image>", "A", images=["small.png"])], {"max_pixels": 9})


def test_a_family_with_unknown_masks_is_refused(read, tiny_model, monkeypatch):
    monkeypatch.setattr("treadle.data.media.support.KNOWN_MASKS", ())
    for family in ("gemma3", "gemma4"):
        with pytest.raises(treadle.InputError, match="attends to its images in a way of its own"):
            read(tiny_model(family), [row("<image>", "Unknown", images=["small.png"])])


@pytest.fixture
def published_voxtral(copy_of):
    """With no tokenizer file but `tekken.json`."""
    folder = copy_of("voxtral")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    return folder


def test_tekken_alone_names_the_package_for_its_template(published_voxtral, read, monkeypatch):
    monkeypatch.setattr("treadle.hub.tekken._has_mistral_common", lambda: False)
    with pytest.raises(treadle.InputError, match="pip install -U mistral-common"):
        read(published_voxtral, [row("<audio>", "A", audios=["tone.wav"])])
    (sample,) = read(published_voxtral, [{"text": "a"}]).train.samples
    assert sample.tokens.tolist() == [1, 35 + ord("a"), 2]


def test_a_template_may_take_sound_only_by_openais_name(read, copy_of, tiny_model):
    folder = copy_of("voxtral")
    strict = (folder / "chat_template.jinja").read_text().replace("'audio'", "'input_audio'")
    strict = strict.replace(
        "{% endif %}{% endfor %}", "{% else %}{{ raise_exception('No') }}{% endif %}{% endfor %}", 1
    )
    (folder / "chat_template.jinja").write_text(strict)
    found, expected = (
        read(one, tiny_media.rows("voxtral")[:1]).train.samples[0] for one in (folder, tiny_model("voxtral"))
    )
    assert found.input_bytes == expected.input_bytes


def test_a_tower_that_needs_timm_names_it(make_recipe, copy_of, monkeypatch):
    folder = change_config(copy_of("gemma3n"), initializer_range=0.03)  # so that no skeleton comes from a cache
    monkeypatch.setitem(BACKENDS_MAPPING, "timm", (lambda: False, BACKENDS_MAPPING["timm"][1]))
    with pytest.raises(treadle.InputError, match=r"model\.name: .*`pip install timm`"):
        treadle.train(make_recipe(folder))


def test_voxtral_gets_the_inputs_that_mistral_common_makes(published_voxtral, read, media, make_recipe):
    pytest.importorskip("mistral_common")
    pytest.importorskip("soundfile")
    rows = [row("<audio>What?", "A tone", "<audio>And now?", "More", audios=["tone.wav", "long.wav"])]
    recipe = make_recipe(published_voxtral, rows, media={"dir": str(media)}, batch={"rows": 1}, train={"steps": 1})
    export = treadle.train(recipe).model

    def question(name, text):
        return {
            "role": "user",
            "content": [{"type": "audio", "path": str(media / name)}, {"type": "text", "text": text}],
        }

    answer = {"role": "assistant", "content": "A tone"}
    conversation = [question("tone.wav", "What?"), answer, question("long.wav", "And now?")]
    for folder in (published_voxtral, export):
        expected = AutoProcessor.from_pretrained(folder).apply_chat_template(conversation)
        data = read(folder, rows)
        (sample,) = data.train.samples
        assert sample.tokens[: sample.response.start].tolist() == expected["input_ids"][0].tolist()
        features = np.concatenate([data.loader(clip).inputs["input_features"] for clip in sample.media])
        torch.testing.assert_close(torch.from_numpy(features), expected["input_features"])
