"""`report.html`: one run, or several side by side, on one page with no scripts and no outside files."""

import html
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from treadle.reporting.alarms import Alarms
from treadle.reporting.charts import COLOURS, Curve, chart, escape, format_number, heat_map, swatch
from treadle.reporting.report_tables import ReportedRun, Table, differing_settings, read_runs, results_table
from treadle.runs.export.shared_settings import reported_settings
from treadle.runs.folder import COMPLETIONS, RunFolder
from treadle.runs.held_out_scores import is_unscored_count

REFRESH = 30  # seconds
# A metric goes under the first heading whose pattern fits its name.
SECTIONS = {
    "Training": r"(loss|reward|lr|grad_norm|loss/.*)$",
    "Held out": r"eval/",
    "Speed and memory": r"tokens/s|peak_memory_mb|time/",
    "Rewards": r"rewards?[_/]|frac_reward|completions/|logged/|tools/|agent/",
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


def page(folders: Sequence[RunFolder]) -> str:
    """Return the HTML of the report on one run, or of the comparison of several."""
    runs = read_runs(folders)
    title = escape(" and ".join(run.name for run in runs))
    parts = [HEAD]
    if len(runs) == 1 and runs[0].overview.get("running"):
        parts.append(f'<meta http-equiv="refresh" content="{REFRESH}">')
    parts.append(f"<title>{title}</title><h1>{title}</h1>")
    parts += _single_run(runs[0]) if len(runs) == 1 else _several_runs(runs)
    parts.append("</html>\n")
    return "\n".join(parts)


def _single_run(run: ReportedRun) -> Iterator[str]:
    yield _table(results_table([run]))
    yield from _warning_list([run])
    yield from _charts([run])
    yield from _details(run)


def _several_runs(runs: Sequence[ReportedRun]) -> Iterator[str]:
    names = "".join(f"<th>{swatch(run.colour)}{escape(run.name)}" for run in runs)
    heading = f"<tr><th>{names}"
    yield _table(results_table(runs), heading)
    yield from _warning_list(runs)
    yield "<h2>Settings that differ</h2>"
    yield _table(differing_settings(runs), heading)
    yield from _charts(runs)
    for run in runs:
        yield f"<details><summary>{swatch(run.colour)}{escape(run.name)}: samples and recipe</summary>"
        yield from _details(run)
        yield "</details>"


def _table(table: Table, heading: str = "") -> str:
    body = ""
    for label, *cells in table:
        body += f"<tr><th>{escape(label)}"
        body += "".join(f"<td>{escape(cell)}" for cell in cells)
    return f"<table>{heading}{body}</table>"


def _warning_list(runs: Sequence[ReportedRun]) -> list[str]:
    items = []
    for run in runs:
        marker = swatch(run.colour) if len(runs) > 1 else ""
        items += [f"<li>{marker}{escape(text)}" for text in _warnings(run)]
    return ['<ul class="warnings">', *items, "</ul>"] if items else []


def _warnings(run: ReportedRun) -> list[str]:
    """Return the warnings from a run's start, its last ten alarms, and each change of its held-out set."""
    facts = [text.strip() for _, text in run.overview.get("facts", ())]
    warnings = [text.removeprefix("warning: ") for text in facts if text.startswith("warning: ")]
    alarms = Alarms()
    raised = [text for row in run.rows for text in alarms.see(row)]
    warnings += raised[-10:]
    for first_step, held_out in run.sets.spans[1:]:
        warnings.append(
            f"from step {first_step:,} the held-out scores are on {held_out.name}, with other rows or settings than "
            "before. They cannot be compared with the earlier ones."
        )
    return warnings


def _charts(runs: Sequence[ReportedRun]) -> Iterator[str]:
    """Yield a chart of each metric, in sections."""
    remaining = _charted_metrics(runs)
    for heading, pattern in SECTIONS.items():
        metrics = [name for name in remaining if re.match(pattern, name)]
        metrics.sort(key=lambda name: not name.endswith("reward"))  # rewards come first
        remaining = [name for name in remaining if name not in metrics]
        figures = "".join(_metric_chart(runs, name) for name in metrics)
        if figures:
            yield f"<h2>{heading}</h2><section>{figures}</section>"
        if heading == "Experts":
            yield from _expert_loads(runs)


def _charted_metrics(runs: Sequence[ReportedRun]) -> list[str]:
    """Return the names of the runs' metrics, without the counts of unscored completions that are always 0."""
    names: dict[str, None] = {}
    for run in runs:
        for row in run.rows:
            names |= {name: None for name, value in row.items() if value or not is_unscored_count(name)}
    return list(names)


def _metric_chart(runs: Sequence[ReportedRun], metric: str) -> str:
    """Return a chart with a curve for each run that has the metric, or nothing if none has a finite value."""
    curves = []
    for run in runs:
        if points := run.points(metric):
            curves.append(Curve(run.name, run.colour, points))
    return chart(metric, curves) if curves else ""


def _expert_loads(runs: Sequence[ReportedRun]) -> Iterator[str]:
    for run in runs:
        if counts := run.overview.get("experts"):
            yield (
                f"<p>{escape(run.name)}, lately: a row for each layer, and a column for each expert. It has "
                f"{swatch(COLOURS[0])}fewer or {swatch(COLOURS[1])}more tokens than the mean.</p>{heat_map(counts)}"
            )


def _details(run: ReportedRun) -> Iterator[str]:
    """Yield a run's completions, held-out answers, set-up, samples and settings."""
    yield from _completions(run.folder)
    yield from _answers(run.folder)
    yield f"<h2>Data and set-up</h2>{_table(_facts_table(run.overview.get('facts', ())))}"
    yield "<h2>Samples</h2><p>The <mark>marked</mark> text is learned."
    for excerpt in run.overview.get("excerpts", ()):
        spans = [f"<mark>{_text(text)}</mark>" if supervised else _text(text) for text, supervised in excerpt]
        yield f"<pre>{''.join(spans)}</pre>"
    settings = yaml.safe_dump(reported_settings(run.settings), sort_keys=False, allow_unicode=True)
    yield "<h2>Settings</h2><p>Those that can hold secrets or private text are only in the run's recipe.yaml."
    yield f"<pre>{_text(settings)}</pre>"


def _facts_table(facts: Sequence[Sequence[str]]) -> Table:
    """Return a line for each fact. Of consecutive facts on one topic, only the first is labelled."""
    table = []
    previous = ""
    for topic, text in facts:
        table.append(["" if topic == previous else topic, text])
        previous = topic
    return table


def _text(value: Any) -> str:
    """Return the HTML of a text, or of a list of messages."""
    turns = value if isinstance(value, list) else [value]
    lines = [": ".join(map(str, turn.values())) if isinstance(turn, dict) else str(turn) for turn in turns]
    return html.escape("\n".join(lines))


def _completions(folder: RunFolder) -> Iterator[str]:
    """Yield the HTML of the latest group of completions."""
    rows = folder.read(COMPLETIONS, last_bytes=1 << 20)
    if not rows:
        return
    group = [row for row in rows if row.get("ticket") == rows[-1].get("ticket")]
    first = group[0]
    yield f"<h2>Completions at step {_text(first.get('step'))}</h2><pre>{_text(first.get('prompt'))}</pre>"
    for row in group:
        reward = row.get("reward")
        shown = format_number(reward) if isinstance(reward, float) else reward
        yield f"<p>Reward {_text(shown)}<pre>{_text(row.get('completion'))}</pre>"


def _answers(folder: RunFolder) -> Iterator[str]:
    """Yield the HTML of the first three held-out answers."""
    label, rows = folder.predictions()
    if rows:
        yield f"<h2>Held-out answers: {escape(label)}</h2>"
    for row in rows[:3]:
        prompt = _text(row.get("prompt"))
        answer = _text(row.get("predict"))
        yield f"<pre>{prompt}<mark>{answer}</mark></pre><p>Label: {_text(row.get('label'))}"
