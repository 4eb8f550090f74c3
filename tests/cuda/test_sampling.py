import random

import numpy as np
import pytest
import torch

from specserve_kernels.reference import ReferenceBackend
from specserve_kernels.sampling import Draw, Question, SamplingRule, is_promise
from tests.cuda.devices import gpu_backend
from tests.kernels.buffers import rows_of
from tests.kernels.test_sampling import check_nan_is_reported, check_runners_up, random_draw


@pytest.mark.parametrize(("vocab", "count"), [(3, 60), (61, 100), (9000, 30)])
def test_choices_match_the_reference(vocab, count):
    torch.manual_seed(vocab)
    rng, logits, backend = random.Random(vocab), 3 * torch.randn(count, vocab + 5), gpu_backend()
    logits[:, vocab:] = 99  # padding
    draws = [random_draw(rng, row, vocab) for row in range(count)]
    actual, expected = (b.sample(rows_of(b, logits), vocab, draws) for b in (backend, ReferenceBackend()))
    assert [choice.token for choice in actual] == [choice.token for choice in expected]
    for draw, own, other in zip(draws, actual, expected, strict=True):
        assert own.confidence < other.confidence + 1e-4
        assert draw.rule.top_p < 1 or own.confidence > other.confidence - 1e-4
    assert backend.sample(rows_of(backend, logits[7:8]), vocab, [draws[7]._replace(row=0)]) == actual[7:8]


def test_runners_up_match_the_reference():
    check_runners_up(gpu_backend(), 200)


def test_ties_go_to_the_lowest_id_and_nan_never_wins():
    backend, logits = gpu_backend(), torch.zeros(3, 50)
    logits[0, [44, 19, 35]] = 2
    logits[1, :30] = torch.nan
    logits[2] = torch.nan
    rows = rows_of(backend, logits)
    choices = backend.sample(rows, 50, [Draw(row, SamplingRule(), ()) for row in range(3)])
    assert [choice.token for choice in choices] == [19, 30, 0]
    assert 0 <= backend.sample(rows, 50, [Draw(2, SamplingRule(temperature=1, top_k=3, top_p=0.5), ())])[0].token < 50


def test_a_nan_anywhere_in_a_row_is_reported():
    check_nan_is_reported(gpu_backend(), 5003)


@pytest.mark.parametrize("vocab", [2, 5003])
def test_scores_match_the_reference(vocab):
    torch.manual_seed(0)
    logits = (4 * torch.randn(8, vocab + 7)).round(decimals=1)  # with ties
    questions = [Question(row, row * 131 % vocab, [0, 1, 5, 20][row % 4]) for row in range(8)]
    results = (b.score(rows_of(b, logits), vocab, questions) for b in (gpu_backend(), ReferenceBackend()))
    for actual, expected in zip(*results, strict=True):
        assert np.array(actual.ranked()) == pytest.approx(np.array(expected.ranked()), abs=1e-5)


def test_a_promise_stands_for_its_token_before_the_host_knows_it():
    backend = gpu_backend()
    logits, rule = rows_of(backend, torch.tensor([[0.0, 1, 3, 2]])), SamplingRule(presence_penalty=9, prompt_length=1)
    first = backend.start_sampling(logits, 4, [Draw(0, rule, [0])])
    second = backend.start_sampling(logits, 4, [Draw(0, rule, [0, *first.tokens])])
    third = backend.start_sampling(logits, 4, [Draw(0, rule, [0, *first.tokens], second.tokens)])
    scores = backend.start_scoring(logits, 4, [Question(0, third.tokens[0], 0)])
    promises = first.tokens + second.tokens + third.tokens
    assert all(map(is_promise, promises))
    assert [(score.token, score.rank) for score in scores()] == [(1, 3)]
    assert backend.resolve(promises) == [2, 3, 1]
