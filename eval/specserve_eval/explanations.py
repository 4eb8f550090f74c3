"""Why a guard held or tripped, in plain words."""

from specserve_eval.results import CUT_OFF_UNIT, KL_UNIT, GuardResult, Verdict


def explain(guard: GuardResult) -> str:
    return {KL_UNIT: _of_kl, CUT_OFF_UNIT: _of_cut_off}.get(guard.unit, _of_length)(guard)


def _of_kl(guard: GuardResult) -> str:
    name, limit = guard.name, f"{guard.limit:g}"
    value, high = f"{guard.estimate.value:.3g} {guard.unit}", f"{guard.estimate.high:.3g}"
    if guard.verdict == Verdict.PASS:
        return f"The {name} guard held: predictions differ by {value}, and at most by {high}. The limit is {limit}."
    if guard.verdict == Verdict.FAIL:
        return f"The {name} guard tripped: predictions differ by {value}, and the limit is {limit}."
    setting = "guard_prompts" if name == "KL" else "guard_samples"
    return f"The {name} is {value}, but may be {high}, and the limit is {limit}; more {setting} would narrow that."


def _of_length(guard: GuardResult) -> str:
    name, change, limit = guard.name, guard.estimate, guard.limit
    found = f"the answers are {abs(change.value):.0f}% {'shorter' if change.value < 0 else 'longer'}"
    if guard.verdict == Verdict.FAIL:
        return f"The {name} guard tripped: {found}, and the limit is {limit:g}%."
    if abs(change.value) <= limit:
        return f"The {name} guard held: {found}, which is within the limit of {limit:g}%."
    return (
        f"The {name} shows a {change.value:+.0f}% change and the limit is {limit:g}, but chance can explain that: "
        f"its interval, {change.low:+.0f} to {change.high:+.0f}, is not wholly past the limit."
    )


def _of_cut_off(guard: GuardResult) -> str:
    found = f"max_tokens ended up to {guard.estimate.value:.0f}% of a model's replies before their answer"
    if guard.verdict == Verdict.PASS:
        return f"The guard on {guard.name} held: {found}, which is within the limit of {guard.limit:g}%."
    return f"There are too many {guard.name}: {found}, and the limit is {guard.limit:g}%; raise --max-tokens."
