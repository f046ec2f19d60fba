"""What is shown of a run: the report, the warnings, the trackers, the utilisation, the trace and the model card."""

import gzip
import json
import random
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

import plain
import tiny
import treadle
from treadle.cli import main
from treadle.reporting import log, utilisation
from treadle.reporting.alarms import GAP, Alarms
from treadle.reporting.charts import TOP, Curve, chart

pytestmark = pytest.mark.llama_layers(1)

MARKUP = '</pre><script>alert(1)</script><img src=x onerror="alert(2)">&amp;'
CHATS = [
    {"messages": [{"role": "user", "content": MARKUP}, {"role": "assistant", "content": answer}]}
    for answer in ("<b>&", "long " * 30)
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.source = set(), set(), "", path.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data

    def assert_inert(self):
        assert not self.tags & {"script", "img", "link", "iframe", "b"}
        assert not self.attributes & {"src", "href", "onerror"} and "url(" not in self.source


def test_the_report_is_there_from_the_first_step_and_keeps_text_as_text(make_recipe, capsys):
    data = {"eval": CHATS[:1], "max_length": 128, "overlong": "truncate"}
    recipe = make_recipe("mixtral", CHATS, data=data, eval={"generate": True, "max_tokens": 2}, train={"steps": 2})
    pages, path = [], Path(recipe["output"]["dir"], "report.html")
    treadle.train(recipe, callbacks=[lambda row: pages.append(Page(path))])
    (page := Page(path)).assert_inert()
    assert ['http-equiv="refresh"' in each.source for each in (pages[0], page)] == [True, False]
    assert "1 of 2" in pages[0].text and "2 of 2" in page.text
    assert page.text.count(MARKUP) == 3  # two samples and a held-out prompt
    assert "<mark>&lt;b&gt;&amp;&lt;|im_end|&gt;</mark>" in page.source
    shown = [
        "loss",
        "lr",
        "grad_norm",
        "tokens/s",
        "time/flops_per_second",
        "peak_memory_mb",
        "moe/max_load",
        "eval/loss",
    ]
    assert all(f"<figcaption>{name}:" in page.source for name in shown)
    assert (page.source.count("<rect"), "2 rows read" in page.text, "max_length: 128" in page.text) == (8, True, True)
    assert all("50% of the rows are too long" in text for text in (capsys.readouterr().out, page.text))


def test_runs_are_compared(make_recipe, tmp_path, capsys, monkeypatch):
    def report(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main(["report", *map(str, arguments)])
        return end.value.code, "".join(capsys.readouterr())

    first = treadle.train(make_recipe(train={"steps": 2})).folder
    second = shutil.copytree(first, tmp_path / "<b>")
    (second / "recipe.yaml").write_text((first / "recipe.yaml").read_text().replace(" lr: 0.01", " lr: 0.5"))
    odd = {"step": 1, "loss": 70, "reward": None, MARKUP: 1, "note": "text"}
    (second / "metrics.jsonl").write_text(f'{json.dumps(odd)}\n[]\n{{"no": "step"}}\n{{"step": 2, "lo')
    tiny.write_rows(second / "completions.jsonl", [{"step": 1, "prompt": MARKUP, "completion": CHATS[0]["messages"]}])
    monkeypatch.chdir(tmp_path)
    status, out = report(first, second)
    mean = sum(row["loss"] for row in plain.metrics(first)) / 2
    assert status == 0
    assert re.search(
        rf"steps +2 of 2 +1 of 2\nresult +step 2, the latest .*\nloss, last 10 steps +{mean:.4g} +70\n", out
    )
    assert re.findall(r"^\w+\.\w+ .*", out, re.MULTILINE)[0].split() == ["optimizer.lr", "0.01", "0.5"]
    (page := Page(tmp_path / "comparison.html")).assert_inert()
    assert re.search("<figcaption>loss:.*?</figure>", page.source)[0].count("<polyline") == 2
    assert f"user: {MARKUP}" in page.text

    before = (first / "report.html").read_text()
    (first / "report.html").unlink()
    assert (report(first)[0], (first / "report.html").read_text()) == (0, before)
    for arguments, message in [
        ([first, tmp_path], "is not a run folder"),
        ([first, "--out", first / "recipe.yaml"], "should end in .html"),
        ([first, "--out", "no/such.html"], "No such file"),
    ]:
        status, out = report(*arguments)
        assert (status, message in out, out.count("\n")) == (2, True, 1)


def test_scores_and_answers_are_labelled_and_unscored_ones_counted(make_recipe, tmp_path, capsys):
    scorer = "async def picky(label, **_):\n    return [1 if text == '<b>&' else None for text in label]"
    (tmp_path / "scorers.py").write_text(scorer)
    held_out = tiny.write_rows(tmp_path / "valid.jsonl", CHATS)
    generation = {"generate": True, "max_tokens": 1, "scorers": f"{tmp_path}/scorers.py:picky"}
    rows = [{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]}]
    recipe = make_recipe("qwen2", rows, data={"eval": str(held_out)}, eval=generation, train={"steps": 1})
    run = treadle.train(recipe).folder
    assert "scores/picky 1.0000 (1 unscored)" in capsys.readouterr().out
    assert "| Held-out `scores/picky` at step 1 | 1 (1 unscored) |" in (run / "model/README.md").read_text()

    treadle.evaluate(recipe, step=0)
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(run)])
    text = Page(run / "report.html").text
    assert "1 (1 unscored) at step 1, on valid.jsonl" in text
    assert "Held-out answers: step 1, on valid.jsonl" in text


def test_a_long_curve_is_small_and_keeps_its_spike():
    drawn = chart("loss", [Curve("run", "red", [(step, 9.0 if step == 54321 else 1.0) for step in range(100_000)])])
    assert len(drawn) < 10_000 and f",{TOP:.1f}" in re.search("<polygon.*?>", drawn)[0]
    for values in ([0.0], [5e-324, 0.0], [-1e38, 1e38], [3.0, 3.0], [1.0, 1 + 1e-15]):
        assert "nan" not in chart("odd", [Curve("run", "red", list(enumerate(values)))])


def warnings(count, **metrics):
    alarms, draw = Alarms(), random.Random(0)
    rows = ({"step": step, **{name: of(step, draw) for name, of in metrics.items()}} for step in range(1, count + 1))
    return [text for row in rows for text in alarms.see(row)]


def test_warnings_come_for_a_sick_run_and_not_for_a_noisy_one():
    def noisy(step, draw):
        return (1 + 20 / step) * draw.lognormvariate(0, 0.25)

    assert warnings(2000, loss=noisy) == []
    (spike,) = warnings(150, loss=lambda step, draw: 9 if step in (100, 101, 140) else noisy(step, draw))
    assert spike.startswith("step 100: the loss jumped to 9, from about 1.")

    rising = {"reward": lambda step, draw: step / 500 + draw.gauss(0, 0.1), "loss": lambda _, draw: draw.gauss(0, 1)}
    healthy = {"frac_reward_zero_std": lambda step, _: min(1, step % 4), "completions/clipped_ratio": lambda *_: 0.1}
    assert warnings(500, **rising, **healthy, **{GAP: lambda *_: 0.01}) == []
    for metrics, start in [
        ({"reward": lambda step, draw: draw.gauss(0.5, 0.1)}, r"step 2\d0: the reward is flat or falling"),
        ({"frac_reward_zero_std": lambda step, _: step > 90}, "step 100: the reward is flat: for 10 steps"),
        ({"completions/clipped_ratio": lambda step, _: 0.5 * (step > 90)}, "step 94: 40% .* cut off"),
        ({GAP: lambda step, _: 0.3 * (step > 90)}, "step 95: the sampler's log-probabilities differ"),
    ]:
        (found,) = warnings(280, **rising | metrics)
        assert re.match(start, found)


def test_tensorboard_has_each_step_once_after_a_run_has_gone_back(make_recipe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = treadle.train(recipe := make_recipe(output={"trackers": "tensorboard"})).folder
    for folder in ("model", "checkpoints/step-3", "checkpoints/step-2"):
        shutil.rmtree(run / folder)
    metrics, events = treadle.train(recipe).metrics, EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([row["loss"] for row in metrics])
    assert "tokens/s" in events.Tags()["scalars"]


def test_a_tracker_that_raises_crashes_or_hangs_does_not_stop_the_run(make_recipe, tmp_path, monkeypatch, capsys):
    for name, text in {
        "wandb": "def init(**_):\n    raise ConnectionError('no way')",
        "trackio": "import os\ndef init(**_): pass\ndef log(*_, **__): os._exit(9)",
        "tensorboard": "import time\ntime.sleep(600)",
    }.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    close = log.Trackers.close

    def once_two_have_failed(self, timeout):
        for name in self._workers.keys() - {"tensorboard"}:
            self._workers[name].call("finish").exception(60)
        close(self, 0)

    monkeypatch.setattr(log.Trackers, "close", once_two_have_failed)
    assert len(treadle.train(make_recipe(output={"trackers": ["wandb", "trackio", "tensorboard"]})).metrics) == 3
    assert dict(re.findall(r"warning: the tracker (\w+) failed \((.*?)\)", capsys.readouterr().out)) == {
        "wandb": "ConnectionError: no way",
        "trackio": "the worker process ended with status 9",
        "tensorboard": "it had not finished after 0 seconds",
    }


def test_a_missing_tracker_is_named_at_the_start(make_recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(treadle.InputError, match=r"output\.trackers needs wandb; install it"):
        treadle.train(make_recipe(output={"trackers": "wandb"}))


@pytest.mark.parametrize(("family", "lora"), [("qwen2", {}), ("mixtral", {}), ("mistral", {"lora": {"rank": 4}})])
def test_the_operations_are_those_that_torch_counts_in_the_stock_model(
    family, lora, make_recipe, tiny_model, monkeypatch
):
    monkeypatch.setattr(utilisation, "peak_of", lambda *_: 1e9)
    rows = tiny.token_rows(3)
    result = treadle.train(make_recipe(family, rows, batch={"rows": 3}, train={"steps": 1}, **lora))
    model = plain.with_adapter(tiny_model(family), result.model) if lora else plain.load(tiny_model(family))
    expected = 0
    for row in rows:
        length, targets = len(row["input_ids"]), torch.tensor(row["labels"][1:]).ne(-100).nonzero()[:, 0]
        embedded = torch.randn(1, length, 64, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            model(inputs_embeds=embedded, logits_to_keep=targets).logits.sum().backward()
        counts = counter.get_flop_counts()["Global"]
        # Eager attention computes the pairs that it masks too, so its own products are counted here.
        seen = sum(min(place, getattr(model.config, "sliding_window", None) or place) for place in range(1, length + 1))
        expected += sum(counts.values()) - counts[torch.ops.aten.bmm] + 2 * 12 * 64 * seen
    (row,) = result.metrics
    assert (row["flops"], row["time/mfu"]) == (expected, pytest.approx(expected / row["seconds"] / 1e9))


def test_known_peaks():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA H20", "NVIDIA L40", "Xeon, 2 threads"]
    assert [utilisation.peak_of(n, torch.bfloat16) for n in names] == [989e12, 756e12, 989e12, 148e12, None, None]
    assert utilisation.peak_of(names[0], torch.float32) is None


def test_a_trace_on_request_and_a_card_without_the_machines_paths(make_recipe, tmp_path):
    recipe = make_recipe("qwen2", lora={"rank": 2}, data={"held_out": 2}, output={"profile": 2}, train={"steps": 2})
    result = treadle.train(recipe, ["kernels.linear=reference"])  # whose products are torch's on every processor
    (trace,) = (result.folder / "profiles").iterdir()
    names = {event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert (trace.name, "aten::mm" in names) == ("step-2-rank-0.json.gz", True)

    adapter = (result.model / "README.md").read_text()
    merged = (treadle.export(result.folder, tmp_path / "merged", step=1, merge=True) / "README.md").read_text()
    assert [yaml.safe_load(card.split("---")[1])["library_name"] for card in (adapter, merged)] == [
        "peft",
        "transformers",
    ]
    assert f"| Held-out `loss` at step 2 | {result.metrics[1]['eval/loss']:.4g} |" in adapter
    assert "| Steps | 1 of 2 |" in merged and "Held-out" not in merged
    assert "rows-0" not in adapter and str(tmp_path.parent) not in adapter + merged
    exec(re.search(r"```python\n(.*?)```", merged, re.DOTALL)[1].replace("PATH", str(tmp_path / "merged")), used := {})
    assert type(used["model"]).__name__ == "Qwen2ForCausalLM"
