"""How closely an answer matches its label, from 0 to 100. ROUGE and BLEU are as LLaMA-Factory reports them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

IDEOGRAPHS = "\u3400-\u9fff"
WORD = re.compile(rf"[^\W_{IDEOGRAPHS}]+|\S")  # a run of letters and digits, or any other mark


def _ngrams(items: Sequence[str], size: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(items[start : start + size]) for start in range(len(items) - size + 1))


def _f_score(shared: int, predicted: int, expected: int) -> float:
    precision = shared / predicted if predicted else 0
    recall = shared / expected if expected else 0
    return 200 * precision * recall / (precision + recall + 1e-8)


def _lcs_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the longest common subsequence."""
    row = [0] * (len(second) + 1)  # for each prefix of `second`
    for word in first:
        above = row
        row = [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if word == other else max(above[place + 1], row[place]))
    return row[-1]


def rouge(prediction: str, label: str) -> dict[str, float]:
    """Return the F-scores of ROUGE-1, ROUGE-2 and ROUGE-L."""
    predicted_words = WORD.findall(prediction)
    label_words = WORD.findall(label)
    scores = {}
    for size in (1, 2):
        predicted = _ngrams(predicted_words, size).keys()
        expected = _ngrams(label_words, size).keys()
        scores[f"rouge-{size}"] = _f_score(len(predicted & expected), len(predicted), len(expected))
    scores["rouge-l"] = _f_score(_lcs_length(predicted_words, label_words), len(predicted_words), len(label_words))
    return scores


def bleu(prediction: str, label: str) -> dict[str, float]:
    """Return BLEU-4 on characters, with NLTK's smoothing method 3."""
    if not set(prediction) & set(label):
        return {"bleu-4": 0.0}
    precisions = 1.0  # multiplied together
    misses = 0
    for size in range(1, 5):
        predicted = _ngrams(prediction, size)
        matches: float = (predicted & _ngrams(label, size)).total()
        if not matches:
            misses += 1
            matches = 0.5**misses
        precisions *= matches / max(1, predicted.total())
    brevity_penalty = min(1, math.exp(1 - len(label) / len(prediction)))
    return {"bleu-4": 100 * precisions**0.25 * brevity_penalty}


def exact_match(prediction: str, label: str) -> dict[str, float]:
    return {"exact_match": 100.0 * (prediction.strip() == label.strip())}


METRICS: dict[str, Callable[[str, str], dict[str, float]]] = {f.__name__: f for f in (rouge, bleu, exact_match)}
