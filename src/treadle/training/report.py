"""`report.html`: one page with no scripts and no outside files."""

from collections.abc import Sequence
from html import escape
from typing import Any

from treadle.training.folder import COMPLETIONS, PREDICTIONS, Metrics, RunFolder, replace_text

Excerpt = list[tuple[str, bool]]  # stretches of a sample's text, and whether each is supervised

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 66em; margin: 2em auto; padding: 0 1em; color: #1c2330 }
figure { display: inline-block; margin: 0 1em 1em 0 } figcaption, th { font-weight: 600; text-align: left }
th { padding-right: 1.5em; vertical-align: top } svg { background: #f4f6f9; font-size: 11px }
polyline { fill: none; stroke: #1f62c4; stroke-width: 1.5 } circle { fill: #1f62c4 } mark { background: #c6ecd0 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f4f6f9; padding: .7em }
"""
POINTS = 500


def write_report(folder: RunFolder, facts: Sequence[tuple[str, str]], excerpts: Sequence[Excerpt]) -> None:
    rows = [{**row, "tokens/s": row["tokens"] / row["seconds"]} for row in folder.metrics()]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("step", "seconds", "tokens", "skipped"))
    title = escape(folder.path.name)
    page = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>',
        f"<h1>{title}</h1>",
        *(_curve(name, rows) for name in sorted(names, key=lambda name: not name.endswith(("loss", "reward")))),
        "<h2>Set-up</h2><table>",
        *(f"<tr><th>{escape(topic)}<td>{escape(text)}" for topic, text in facts),
        "</table><h2>Samples</h2><p>The <mark>marked</mark> text is learned.",
        *(
            "<pre>" + "".join(f"<mark>{escape(t)}</mark>" if on else escape(t) for t, on in e) + "</pre>"
            for e in excerpts
        ),
        *_completions(folder),
        *_answers(folder),
        f"<h2>Recipe</h2><pre>{escape((folder.path / 'recipe.yaml').read_text(encoding='utf-8'))}</pre></html>",
    ]
    replace_text(folder.path / "report.html", "\n".join(page))


def _completions(folder: RunFolder) -> list[str]:
    """The latest group."""

    def shown(text: Any) -> str:
        turns = [text] if isinstance(text, str) else [" ".join(map(str, message.values())) for message in text]
        return "<pre>" + escape("\n".join(turns)) + "</pre>"

    rows = folder.read(COMPLETIONS, last_bytes=1 << 20)
    group = [row for row in rows if row["ticket"] == rows[-1]["ticket"]]
    start = [f"<h2>Completions at step {row['step']}</h2>{shown(row['prompt'])}" for row in group[:1]]
    return start + [f"<p>Reward {row['reward']}{shown(row['completion'])}" for row in group]


def _answers(folder: RunFolder) -> list[str]:
    rows = [{key: escape(text) for key, text in row.items()} for row in folder.read(PREDICTIONS)[:3]]
    shown = [f"<pre>{row['prompt']}<mark>{row['predict']}</mark></pre><p>Label: {row['label']}" for row in rows]
    return ["<h2>Held-out answers</h2>", *shown] if rows else []


def _curve(name: str, rows: list[Metrics]) -> str:
    points = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
    if not points:
        return ""
    last, values = points[-1], [value for _, value in points]
    low, high, first = min(values), max(values), points[0][0]
    places = [
        (60 + 250 * (step - first) / (last[0] - first or 1), 140 - 128 * (value - low) / (high - low or 1))
        for step, value in [*points[:: 1 + len(points) // POINTS], last]
    ]
    return (
        f'<figure><figcaption>{escape(name)}: {last[1]:.4g}</figcaption><svg width="320" height="165" role="img">'
        f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in places)}"/>'
        f'<circle cx="{places[-1][0]:.1f}" cy="{places[-1][1]:.1f}" r="2.5"/>'
        f'<text x="4" y="16">{high:.4g}</text><text x="4" y="143">{low:.4g}</text>'
        f'<text x="60" y="159">step {first}</text>'
        f'<text x="312" y="159" text-anchor="end">{last[0]}</text></svg></figure>'
    )
