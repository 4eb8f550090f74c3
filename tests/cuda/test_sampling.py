import random

import numpy as np
import pytest
import torch

from specserve_kernels.reference.backend import ReferenceBackend
from specserve_kernels.sampling import SamplingRule
from tests.cuda.devices import gpu_backend
from tests.kernels.batches import Draw, sample, score
from tests.kernels.test_sampling import check_nan_is_reported, check_runners_up, random_draw


@pytest.mark.parametrize(("vocab", "count"), [(3, 60), (61, 100), (9000, 30)])
def test_choices_match_the_reference(vocab, count):
    torch.manual_seed(vocab)
    rng, logits, backend = random.Random(vocab), 3 * torch.randn(count, vocab + 5), gpu_backend()
    logits[:, vocab:] = 99  # padding
    draws = [random_draw(rng, row, vocab) for row in range(count)]
    actual, expected = (sample(b, logits, vocab, draws) for b in (backend, ReferenceBackend()))
    assert actual["token"].tolist() == expected["token"].tolist()
    for draw, own, other in zip(draws, actual["confidence"], expected["confidence"], strict=True):
        assert own < other + 1e-4
        assert draw.rule.top_p < 1 or own > other - 1e-4
    assert sample(backend, logits, vocab, draws[7:8]).tolist() == actual[7:8].tolist()


def test_runners_up_match_the_reference():
    check_runners_up(gpu_backend(), 200)


def test_ties_go_to_the_lowest_id_and_nan_never_wins():
    backend, logits = gpu_backend(), torch.zeros(3, 50)
    logits[0, [44, 19, 35]] = 2
    logits[1, :30] = torch.nan
    logits[2] = torch.nan
    choices = sample(backend, logits, 50, [Draw(row, SamplingRule(), ()) for row in range(3)])
    assert choices["token"].tolist() == [19, 30, 0]
    assert 0 <= sample(backend, logits, 50, [Draw(2, SamplingRule(temperature=1, top_k=3, top_p=0.5))])["token"][0] < 50


def test_a_nan_anywhere_in_a_row_is_reported():
    check_nan_is_reported(gpu_backend(), 5003)


@pytest.mark.parametrize("vocab", [2, 5003])
def test_scores_match_the_reference(vocab):
    torch.manual_seed(0)
    logits = (4 * torch.randn(8, vocab + 7)).round(decimals=1)  # with ties
    questions = [(row, row * 131 % vocab, [0, 1, 5, 20][row % 4]) for row in range(8)]
    results = (score(b, logits, vocab, questions) for b in (gpu_backend(), ReferenceBackend()))
    for actual, expected in zip(*results, strict=True):
        assert np.array(actual.ranked()) == pytest.approx(np.array(expected.ranked()), abs=1e-5)
