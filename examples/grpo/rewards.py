import re


def correct(completions, answer, **kwargs):
    """1 if the right number is the only one in the reply, so that listing all three earns nothing."""
    return [
        float(re.findall(r"\d+", turns[-1]["content"]) == [str(number)])
        for turns, number in zip(completions, answer, strict=True)
    ]
