"""`report.html`: one run, or several side by side, on one page with no scripts and no outside files."""

import html
import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import yaml

from treadle.reporting.alarms import Alarms
from treadle.reporting.charts import COLOURS, Curve, chart, escape, heat_map, short, swatch
from treadle.runs.best import ResultStep, result_of
from treadle.runs.export.shared_settings import reported_settings
from treadle.runs.folder import COMPLETIONS, METRICS, Metrics, RunFolder, with_speed
from treadle.runs.held_out import SetHistory
from treadle.runs.held_out_scores import is_unscored_count, score_text
from treadle.runtime.errors import InputError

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
    settings: dict[str, Any]  # all of them; only `reported_settings` may be shown
    result: ResultStep | None
    sets: SetHistory

    def values(self, name: str) -> list[tuple[int, float]]:
        found = ((row["step"], row.get(name)) for row in self.rows)
        return [(step, value) for step, value in found if isinstance(value, int | float) and math.isfinite(value)]


def page(folders: Sequence[RunFolder]) -> str:
    runs = _read(folders)
    title = escape(" and ".join(run.name for run in runs))
    running = any(run.overview.get("running") for run in runs)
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
    """Return the page's tables for a terminal, with a column for each run."""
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
        rows = list(map(with_speed, folder.metrics()))
        colour = COLOURS[index % len(COLOURS)]
        if not (settings := folder.settings()):
            raise InputError(f"{recipe} is not as treadle wrote it")
        sets = SetHistory.read(folder)
        runs.append(_Run(name, colour, folder, rows, folder.overview(), settings, result_of(folder), sets))
    return runs


def _score(run: _Run, name: str) -> str:
    """Return a held-out score of the run's result, or else the latest one, with its step and its set."""
    measured = [row for row in run.rows if name in row]
    if not measured:
        return ""
    row = next((row for row in measured if run.result and row["step"] == run.result.step), measured[-1])
    held = run.sets.at(row["step"])
    return f"{score_text(row, name, '.4g')} at step {row['step']:,}" + (f", on {held.name}" if held else "")


def _summary(runs: Sequence[_Run]) -> list[list[str]]:
    """Return the table of results: a line for each that any run has, and a column for each run."""
    names = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    scorers = [name for name in names if name.startswith("eval/scores/") and not is_unscored_count(name)]
    scores = ["eval/loss", "eval/reward", *scorers]

    def of(run: _Run) -> dict[str, str]:
        def over(name: str, reduce: Any, form: Any = short) -> str:
            values = [value for _, value in run.values(name)]
            return str(form(reduce(values))) if values else ""

        def lately(values: list[float]) -> float:
            return statistics.fmean(values[-10:])

        done = run.rows[-1]["step"] if run.rows else 0
        return {
            "steps": f"{done:,} of {run.overview['total']:,}" if "total" in run.overview else f"{done:,}",
            "result": str(run.result or ""),
            "loss, last 10 steps": over("loss", lately),
            "reward, last 10 steps": over("reward", lately),
            **{f"held-out {name.removeprefix('eval/')}": _score(run, name) for name in scores},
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
    """Return a line for each setting in which the runs differ. A private one shows only which runs agree."""
    private = [dict(_flattened(run.settings)) for run in runs]
    public = [dict(_flattened(reported_settings(run.settings))) for run in runs]
    lines = []
    for key in dict.fromkeys(key for settings in private for key in settings if key != "output.dir"):
        values = [settings.get(key, "") for settings in private]
        variants = list(dict.fromkeys(values))
        if len(variants) == 1:
            continue
        shown = [settings.get(key, "") for settings in public]
        if len(set(shown)) < len(variants):
            shown = [value and f"private value {variants.index(value) + 1}" for value in values]
        lines.append([key, *shown])
    return lines


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each setting under its dotted key."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = value[0] if len(value) == 1 else dict(enumerate(value, 1))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}".lstrip("."))
    elif value not in (None, []):
        yield key, str(value)


def _table(lines: Sequence[Sequence[str]], runs: Sequence[_Run] = ()) -> str:
    head = "<tr><th>" + "".join(f"<th>{swatch(run.colour)}{escape(run.name)}" for run in runs) if runs else ""
    body = (f"<tr><th>{escape(name)}" + "".join(f"<td>{escape(cell)}" for cell in cells) for name, *cells in lines)
    return f"<table>{head}{''.join(body)}</table>"


def _warnings(runs: Sequence[_Run]) -> list[str]:
    items = []
    for run in runs:
        alarms = Alarms()
        facts = [text.strip() for _, text in run.overview.get("facts", ())]
        found = [text.removeprefix("warning: ") for text in facts if text.startswith("warning: ")]
        found += [text for row in run.rows for text in alarms.see(row)][-10:]
        found += [
            f"from step {first:,} the held-out scores are on {held.name}, with other rows or settings than before. "
            "They cannot be compared with the earlier ones."
            for first, held in run.sets.spans[1:]
        ]
        items += [f"<li>{swatch(run.colour) if runs[1:] else ''}{escape(text)}" for text in found]
    return ['<ul class="warnings">', *items, "</ul>"] if items else []


def _charts(runs: Sequence[_Run]) -> Iterator[str]:
    found = (name for run in runs for row in run.rows for name in row if row[name] or not is_unscored_count(name))
    names = list(dict.fromkeys(found))
    for heading, pattern in SECTIONS.items():
        own = [n for n in names if re.match(pattern, n)]
        names = [n for n in names if not re.match(pattern, n)]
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
        yield "<pre>" + "".join(f"<mark>{_text(t)}</mark>" if on else _text(t) for t, on in excerpt) + "</pre>"
    settings = yaml.safe_dump(reported_settings(run.settings), sort_keys=False, allow_unicode=True)
    yield "<h2>Settings</h2><p>Those that can hold secrets or private text are only in the run's recipe.yaml."
    yield f"<pre>{_text(settings)}</pre>"
    yield "" if alone else "</details>"


def _without_repeats(facts: Sequence[Sequence[str]]) -> list[list[str]]:
    topics = ["", *(topic for topic, _ in facts)]
    return [["" if topic == before else topic, text] for (topic, text), before in zip(facts, topics, strict=False)]


def _text(value: Any) -> str:
    """Return the HTML of a text, or of a list of messages."""
    turns = value if isinstance(value, list) else [value]
    return html.escape("\n".join(": ".join(map(str, t.values())) if isinstance(t, dict) else str(t) for t in turns))


def _completions(folder: RunFolder) -> list[str]:
    """Return the HTML of the latest group of completions."""
    rows = folder.read(COMPLETIONS, last_bytes=1 << 20)
    group = [row for row in rows if row.get("ticket") == rows[-1].get("ticket")]
    start = [f"<h2>Completions at step {_text(r.get('step'))}</h2><pre>{_text(r.get('prompt'))}</pre>" for r in group]
    return start[:1] + [
        f"<p>Reward {_text(row.get('reward'))}<pre>{_text(row.get('completion'))}</pre>" for row in group
    ]


def _answers(folder: RunFolder) -> Iterator[str]:
    label, rows = folder.predictions()
    if rows:
        yield f"<h2>Held-out answers: {escape(label)}</h2>"
    for row in rows[:3]:
        prompt, answer, gold = (_text(row.get(key)) for key in ("prompt", "predict", "label"))
        yield f"<pre>{prompt}<mark>{answer}</mark></pre><p>Label: {gold}"
