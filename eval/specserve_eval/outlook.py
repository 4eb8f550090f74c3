"""Says before a run what so many items can and cannot show."""

import math

from specserve_eval import statistics

_TYPICAL_FLIP_RATE = 0.1


def without_labels(name: str, items: int, limit: float) -> str:
    opening = f"{name}, {items} prompts without answers, of whose results under {100 * limit:g}% may change"
    if items < (fewest := statistics.fewest_prompts(limit)):
        return f"{opening}: cannot PASS, which takes at least {fewest} prompts"
    most = max(count for count in range(items) if statistics.accuracy_interval(count, items)[1] <= limit)
    return f"{opening}: it will PASS if at most {most} of them do"


def with_labels(name: str, items: int, margin: float) -> str:
    power = statistics.resolving_power()
    loss = 100 * (margin + math.sqrt(power * _TYPICAL_FLIP_RATE / items))
    failing = (
        f"a loss of about {loss:.1f} points or more will probably FAIL" if loss < 100 else "it is unlikely to FAIL"
    )
    opening = f"{name}, {items} items at a margin of {100 * margin:g} points"
    if items < (fewest := statistics.fewest_items(margin)):
        return f"{opening}: cannot PASS on an equal score, which takes at least {fewest} items; {failing}"
    flips = min(1.0, items * margin**2 / power)
    return f"{opening}: a harmless change will probably PASS if it flips under {flips:.1%} of them; {failing}"
