"""How much of its label an answer has, from 0 to 100. ROUGE and BLEU are as LLaMA-Factory reports them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

IDEOGRAPHS = "\u3400-\u9fff"
WORD = re.compile(rf"[^\W_{IDEOGRAPHS}]+|\S")  # a run of letters and digits, or any other mark


def _grams(items: Sequence[str], size: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(items[start : start + size]) for start in range(len(items) - size + 1))


def _f_score(shared: int, predicted: int, wanted: int) -> float:
    precision, recall = (shared / count if count else 0 for count in (predicted, wanted))
    return 200 * precision * recall / (precision + recall + 1e-8)


def rouge(prediction: str, label: str) -> dict[str, float]:
    ours = WORD.findall(prediction)
    theirs = WORD.findall(label)
    scores = {}
    for size in (1, 2):
        predicted = _grams(ours, size).keys()
        wanted = _grams(theirs, size).keys()
        scores[f"rouge-{size}"] = _f_score(len(predicted & wanted), len(predicted), len(wanted))
    longest = [0] * (len(theirs) + 1)  # common subsequences, with each start of the label
    for word in ours:
        above = longest
        longest = [0]
        for place, other in enumerate(theirs):
            longest.append(above[place] + 1 if word == other else max(above[place + 1], longest[place]))
    return scores | {"rouge-l": _f_score(longest[-1], len(ours), len(theirs))}


def bleu(prediction: str, label: str) -> dict[str, float]:
    """On characters, with NLTK's third smoothing."""
    if not set(prediction) & set(label):
        return {"bleu-4": 0.0}
    product = 1.0
    misses = 0
    for size in range(1, 5):
        predicted = _grams(prediction, size)
        matches = (predicted & _grams(label, size)).total()
        misses += not matches
        product *= (matches or 0.5**misses) / max(1, predicted.total())
    return {"bleu-4": 100 * product**0.25 * min(1, math.exp(1 - len(label) / len(prediction)))}


def exact_match(prediction: str, label: str) -> dict[str, float]:
    return {"exact_match": 100.0 * (prediction.strip() == label.strip())}


METRICS: dict[str, Callable[[str, str], dict[str, float]]] = {f.__name__: f for f in (rouge, bleu, exact_match)}
