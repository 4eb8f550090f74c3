"""The first promise: nothing but the model, the prompt, the parameters and the seed decides a reply."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from tests.support.engines import Rig
from tests.support.schedules import check_random_schedules
from tests.support.tiny_models import save_tiny_model

SCHEDULES = 80
DRAFTERS = {"custom", "prediction", "lookup", "draft_model", "self", "eagle3", "dflash", "grammar"}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    windowed = save_tiny_model(tmp_path_factory.mktemp("windowed"), "mistral", seed=1, sliding_window=19)
    return {folder: Rig(folder, spec_method="none", threads=1) for folder in (tiny, str(windowed))}


def test_replies_are_bit_identical_under_random_schedules(models, tiny_heads):
    seen = check_random_schedules(models, [*models, *tiny_heads], range(SCHEDULES))
    assert seen.keys() >= DRAFTERS
    assert min(seen.values()) >= 20, f"the schedules must exercise everything: {seen}"


def test_speculative_sampling_follows_the_models_distribution(tiny):
    """The joint distribution of three tokens, the later ones drafted, against the target's own logprobs."""
    rig, prompt, count = Rig(tiny, spec_method="draft_model", spec_model=tiny, spec_tokens=2), [5, 6, 7], 4096
    params = {"temperature": 0.8, "top_k": 3, "ignore_eos": True}
    requests = [rig.request(prompt, n=128, seed=seed, max_tokens=3, **params) for seed in range(count // 128)]
    seen = Counter(tuple(reply.tokens) for replies in rig.run(requests) for reply in replies)
    assert rig.stats().accepted_tokens > count // 2

    paths = {(): 1.0}
    for _ in range(3):
        tops = {path: rig.one([*prompt, *path], max_tokens=1, logprobs=3).scores[0].top for path in paths}
        weights = {path: {token: np.exp(logprob / 0.8) for token, logprob in top} for path, top in tops.items()}
        paths = {
            (*path, token): paths[path] * weight / sum(options.values())
            for path, options in weights.items()
            for token, weight in options.items()
        }
    assert seen.keys() <= paths.keys()
    assert stats.chisquare([seen[path] for path in paths], [count * share for share in paths.values()]).pvalue > 1e-3


def test_seed_choice_and_prompt_each_select_other_noise(tiny):
    rig, flat = Rig(tiny), {"temperature": 1e5, "ignore_eos": True}  # so the noise alone decides
    requests = [
        rig.request(prompt, seed=seed, n=2, **flat) for prompt in ([5], [6]) for seed in (1, 2, None, None, -1, -1)
    ]
    assert len({tuple(reply.tokens) for replies in rig.run(requests) for reply in replies}) == 24
