"""`report.html`: one run, or several side by side, on one page with no scripts and no outside files."""

import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from html import escape
from pathlib import Path
from typing import Any

import yaml

from treadle.errors import InputError
from treadle.training.alarms import Alarms
from treadle.training.charts import COLOURS, Curve, chart, heat_map, short, swatch
from treadle.training.folder import COMPLETIONS, METRICS, PREDICTIONS, Metrics, RunFolder, with_speed

REFRESH = 30  # seconds
# A metric goes under the first heading whose pattern fits its name.
SECTIONS = {
    "Training": r"(loss|reward|lr|grad_norm|loss/.*)$",
    "Held out": r"eval/",
    "Speed and memory": r"tokens/s|peak_memory_mb|time/",
    "Rewards": r"rewards?[_/]|frac_reward|completions/|logged/|tools/",
    "Experts": r"moe/",
    "Data": r"tokens|trained_tokens|data/",
    "More": r"(?!(step|seconds|flops|skipped)$)",
}
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1"><style>
:root { color-scheme: light dark; --shade: #8882; --faint: #8881 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
h1, td, li, figcaption, pre { overflow-wrap: anywhere } h2 { margin-top: 1.6em; border-bottom: 1px solid var(--shade) }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(19em, 1fr)); gap: 1em } figure { margin: 0 }
figcaption, th { font-weight: 600; text-align: left } figcaption span { font-weight: 400 }
th, td { padding: .1em 1.5em .1em 0; vertical-align: top } table { border-collapse: collapse }
svg { display: block; width: 100%; background: var(--faint); font-size: 11px } text { fill: currentColor; opacity: .7 }
.grid { stroke: var(--shade) } polyline { fill: none; stroke-width: 1.5 } polygon { opacity: .25 }
pre { white-space: pre-wrap; background: var(--faint); padding: .7em } mark { background: #2ea04340; color: inherit }
.warnings { background: #e0701a26; padding: .7em .7em .7em 2em }
</style>"""


@dataclass(frozen=True)
class _Run:
    name: str
    colour: str
    folder: RunFolder
    rows: list[Metrics]
    overview: dict[str, Any]
    recipe: str

    def values(self, name: str) -> list[tuple[int, float]]:
        found = ((row["step"], row.get(name)) for row in self.rows)
        return [(step, value) for step, value in found if isinstance(value, int | float) and math.isfinite(value)]


def page(folders: Sequence[RunFolder]) -> str:
    runs = _read(folders)
    title, running = escape(" and ".join(run.name for run in runs)), any(run.overview.get("running") for run in runs)
    parts = [
        HEAD,
        f'<meta http-equiv="refresh" content="{REFRESH}">' if running and not runs[1:] else "",
        f"<title>{title}</title><h1>{title}</h1>",
        _table(_summary(runs), runs if runs[1:] else ()),
        *_warnings(runs),
        *(["<h2>Settings that differ</h2>", _table(_differences(runs), runs)] if runs[1:] else ()),
        *_charts(runs),
        *(part for run in runs for part in _details(run, alone=not runs[1:])),
    ]
    return "\n".join([*parts, "</html>\n"])


def comparison(folders: Sequence[RunFolder]) -> list[list[str]]:
    """The page's tables, for a terminal: a column for each run."""
    runs = _read(folders)
    return [["", *(run.name for run in runs)], *_summary(runs), *_differences(runs)]


def _read(folders: Sequence[RunFolder]) -> list[_Run]:
    names = [folder.path.name for folder in folders]
    if len(set(names)) < len(names):
        common = os.path.commonpath([folder.path.parent for folder in folders])
        names = [str(folder.path.relative_to(common)) for folder in folders]
    runs = []
    for index, (name, folder) in enumerate(zip(names, folders, strict=True)):
        if not ((folder.path / METRICS).is_file() and (recipe := folder.path / "recipe.yaml").is_file()):
            raise InputError(f"{folder.path} is not a run folder: that has a recipe.yaml and a {METRICS}")
        rows, text = list(map(with_speed, folder.metrics())), recipe.read_text(encoding="utf-8", errors="replace")
        runs.append(_Run(name, COLOURS[index % len(COLOURS)], folder, rows, folder.overview(), text))
    return runs


def _summary(runs: Sequence[_Run]) -> list[list[str]]:
    def of(run: _Run) -> dict[str, str]:
        def over(name: str, reduce: Any, form: Any = short) -> str:
            values = [value for _, value in run.values(name)]
            return str(form(reduce(values))) if values else ""

        def lately(values: list[float]) -> float:
            return statistics.fmean(values[-10:])

        done = run.rows[-1]["step"] if run.rows else 0
        return {
            "steps": f"{done:,} of {run.overview['total']:,}" if "total" in run.overview else f"{done:,}",
            "loss, last 10 steps": over("loss", lately),
            "reward, last 10 steps": over("reward", lately),
            "held-out loss": over("eval/loss", lambda values: values[-1]),
            "held-out reward": over("eval/reward", lambda values: values[-1]),
            "tokens": over("tokens", sum, "{:,.0f}".format),
            "time": over("seconds", sum, lambda seconds: timedelta(seconds=round(seconds))),
            "median tokens/s": over("tokens/s", statistics.median, "{:,.0f}".format),
            "median FLOP/s": over("time/flops_per_second", statistics.median),
            "median share of the peak": over("time/mfu", statistics.median, "{:.1%}".format),
            "peak memory": over("peak_memory_mb", max, "{:,.0f} MiB".format),
            "skipped steps": over("skipped", len),
        }

    columns = list(map(of, runs))
    return [[key, *(column[key] for column in columns)] for key in columns[0] if any(c[key] for c in columns)]


def _differences(runs: Sequence[_Run]) -> list[list[str]]:
    def flat(key: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = value[0] if len(value) == 1 else dict(enumerate(value, 1))
        if isinstance(value, dict):
            for name, item in value.items():
                yield from flat(f"{key}.{name}".lstrip("."), item)
        elif value is not None:
            yield key, str(value)

    def settings(run: _Run) -> dict[str, str]:
        try:
            if any(
                isinstance(token, yaml.AliasToken) for token in yaml.scan(run.recipe)
            ):  # a few can stand for billions
                raise yaml.YAMLError
            return dict(flat("", yaml.safe_load(run.recipe)))
        except (yaml.YAMLError, RecursionError):
            raise InputError(f"{Path(run.folder.path, 'recipe.yaml')} is not as treadle wrote it") from None

    columns = list(map(settings, runs))
    keys = dict.fromkeys(key for column in columns for key in column if key != "output.dir")
    return [[key, *values] for key in keys if len(set(values := [column.get(key, "") for column in columns])) > 1]


def _table(lines: Sequence[Sequence[str]], runs: Sequence[_Run] = ()) -> str:
    head = "<tr><th>" + "".join(f"<th>{swatch(run.colour)}{escape(run.name)}" for run in runs) if runs else ""
    body = (f"<tr><th>{escape(name)}" + "".join(f"<td>{escape(cell)}" for cell in cells) for name, *cells in lines)
    return f"<table>{head}{''.join(body)}</table>"


def _warnings(runs: Sequence[_Run]) -> list[str]:
    items = []
    for run in runs:
        alarms, facts = Alarms(), [text.strip() for _, text in run.overview.get("facts", ())]
        found = [text.removeprefix("warning: ") for text in facts if text.startswith("warning: ")]
        found += [text for row in run.rows for text in alarms.see(row)][-10:]
        items += [f"<li>{swatch(run.colour) if runs[1:] else ''}{escape(text)}" for text in found]
    return ['<ul class="warnings">', *items, "</ul>"] if items else []


def _charts(runs: Sequence[_Run]) -> Iterator[str]:
    names = list(dict.fromkeys(name for run in runs for row in run.rows for name in row))
    for heading, pattern in SECTIONS.items():
        own, names = [n for n in names if re.match(pattern, n)], [n for n in names if not re.match(pattern, n)]
        drawn = [
            chart(name, curves)
            for name in sorted(own, key=lambda name: not name.endswith("reward"))
            if (curves := [Curve(run.name, run.colour, points) for run in runs if (points := run.values(name))])
        ]
        if drawn:
            yield f"<h2>{heading}</h2><section>{''.join(drawn)}</section>"
        for run in runs if heading == "Experts" else ():
            if counts := run.overview.get("experts"):
                yield (
                    f"<p>{escape(run.name)}, lately: a row for each layer, and a column for each expert. It has "
                    f"{swatch(COLOURS[0])}fewer or {swatch(COLOURS[1])}more tokens than the mean.</p>{heat_map(counts)}"
                )


def _details(run: _Run, alone: bool) -> Iterator[str]:
    yield "" if alone else f"<details><summary>{swatch(run.colour)}{escape(run.name)}: samples and recipe</summary>"
    yield from _completions(run.folder)
    yield from _answers(run.folder)
    yield f"<h2>Data and set-up</h2>{_table(_without_repeats(run.overview.get('facts', ())))}"
    yield "<h2>Samples</h2><p>The <mark>marked</mark> text is learned."
    for excerpt in run.overview.get("excerpts", ()):
        yield "<pre>" + "".join(f"<mark>{escape(t)}</mark>" if on else escape(t) for t, on in excerpt) + "</pre>"
    yield f"<h2>Recipe</h2><pre>{escape(run.recipe)}</pre>"
    yield "" if alone else "</details>"


def _without_repeats(facts: Sequence[Sequence[str]]) -> list[list[str]]:
    topics = ["", *(topic for topic, _ in facts)]
    return [["" if topic == before else topic, text] for (topic, text), before in zip(facts, topics, strict=False)]


def _text(value: Any) -> str:
    """A text, or a list of messages."""
    turns = value if isinstance(value, list) else [value]
    return escape("\n".join(": ".join(map(str, t.values())) if isinstance(t, dict) else str(t) for t in turns))


def _completions(folder: RunFolder) -> list[str]:
    """The latest group."""
    rows = folder.read(COMPLETIONS, last_bytes=1 << 20)
    group = [row for row in rows if row.get("ticket") == rows[-1].get("ticket")]
    start = [f"<h2>Completions at step {_text(r.get('step'))}</h2><pre>{_text(r.get('prompt'))}</pre>" for r in group]
    return start[:1] + [
        f"<p>Reward {_text(row.get('reward'))}<pre>{_text(row.get('completion'))}</pre>" for row in group
    ]


def _answers(folder: RunFolder) -> list[str]:
    rows = [[_text(row.get(key)) for key in ("prompt", "predict", "label")] for row in folder.read(PREDICTIONS)[:3]]
    shown = [f"<pre>{prompt}<mark>{answer}</mark></pre><p>Label: {label}" for prompt, answer, label in rows]
    return ["<h2>Held-out answers</h2>", *shown] if rows else []
