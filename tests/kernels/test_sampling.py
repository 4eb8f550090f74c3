import random

import numpy as np
import pytest
import torch
from scipy import stats

from specserve_kernels import noise
from specserve_kernels.records import NAN_CONFIDENCE
from specserve_kernels.reference.backend import ReferenceBackend
from specserve_kernels.sampling import LogitBias, SamplingRule, mask_size
from tests.kernels.batches import Draw, sample, score


def random_draw(rng, row, vocab):
    def sometimes(value, usual):
        return value if rng.random() < 0.4 else usual

    history = [rng.randrange(min(vocab, 40)) for _ in range(rng.randint(1, 60))]
    rule = SamplingRule(
        key=rng.getrandbits(64),
        temperature=rng.choice([0, 0.3, 1, 1.7]),
        top_k=sometimes(rng.choice([1, 5, 50, 10**12]), 0),
        top_p=sometimes(rng.choice([0, 0.3, 0.9]), 1),
        min_p=sometimes(rng.choice([0.02, 0.5, 1]), 0),
        repetition_penalty=sometimes(rng.uniform(0.5, 2), 1),
        frequency_penalty=sometimes(rng.uniform(-2, 2), 0),
        presence_penalty=sometimes(rng.uniform(-2, 2), 0),
        prompt_length=rng.randint(0, len(history)),
        bias=LogitBias(sometimes({rng.randrange(vocab): rng.uniform(-9, 9) for _ in range(5)}, {})),
        early_banned=sometimes(range(vocab // 2), ()),
        banned_until=rng.randint(0, 60),
    )
    # The last token always stays, since it is never banned early.
    allowed = (rng.getrandbits(vocab) | 1 << vocab - 1).to_bytes(mask_size(vocab), "little")
    return Draw(row, rule, history[:-3], history[-3:], allowed=sometimes(allowed, None))


@pytest.mark.parametrize("vocab", [3, 61, 1003])
def test_choices_match_the_reference(cpu, vocab):
    torch.manual_seed(vocab)
    rng, logits = random.Random(vocab), 3 * torch.randn(300, vocab + 5)
    logits[:, vocab:] = 99  # padding
    draws = [random_draw(rng, row, vocab) for row in range(len(logits))]
    actual, expected = (sample(backend, logits, vocab, draws) for backend in (cpu(2), ReferenceBackend()))
    assert actual["token"].tolist() == expected["token"].tolist()
    assert actual["confidence"] == pytest.approx(expected["confidence"], abs=1e-4)
    assert sample(cpu(1), logits, vocab, draws[7:8]).tolist() == actual[7:8].tolist()


def check_runners_up(backend, count):
    torch.manual_seed(0)
    rng, logits = random.Random(0), (3 * torch.randn(count, 300)).round()  # with ties
    draws = [random_draw(rng, row, 300) for row in range(count)]
    draws = [draw for draw in draws if draw.rule.top_p == draw.rule.repetition_penalty == 1]
    draws = [draw for draw in draws if draw.rule.frequency_penalty == draw.rule.presence_penalty == 0]
    actual, expected = (sample(one, logits, 300, draws, is_draft=True) for one in (backend, ReferenceBackend()))
    assert actual["confidence"] == pytest.approx(expected["confidence"], abs=1e-4)
    is_possible = expected["confidence"] > 0
    assert is_possible[:, 1:].sum() > 8
    assert actual["token"][is_possible].tolist() == expected["token"][is_possible].tolist()


def test_runners_up_match_the_reference(cpu):
    check_runners_up(cpu(2), 600)


PROBABILITIES = np.array([0.4, 0.2, 0.15, 0.1, 0.07, 0.05, 0.02, 0.009, 0.001])


@pytest.mark.parametrize("varied", ["key", "position"])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 2}, PROBABILITIES**0.5),
        ({"temperature": 1, "top_k": 3}, PROBABILITIES[:3]),
        ({"temperature": 1, "top_p": 0.8}, PROBABILITIES[:4]),
        ({"temperature": 1, "min_p": 0.1}, PROBABILITIES[:6]),
    ],
)
def test_sampling_follows_the_softmax(cpu, varied, settings, weights):
    backend, count, rule = cpu(2), 10_000, SamplingRule(key=5, **settings)
    if varied == "key":  # consecutive keys are the hardest case for the hash
        draws = [Draw(0, SamplingRule(key=key, **settings), ()) for key in range(count)]
    else:
        draws = [Draw(0, rule, range(position)) for position in range(count)]
    seen = np.bincount(sample(backend, torch.tensor(PROBABILITIES).log()[None], len(PROBABILITIES), draws)["token"])
    assert len(seen) == len(weights)
    assert stats.chisquare(seen, count * weights / weights.sum()).pvalue > 1e-3


def test_a_long_flat_tail_gets_its_share(cpu):
    backend, vocab, count = cpu(2), 20_000, 1000
    logits = torch.zeros(1, vocab)
    logits[0, 0] = np.log(vocab - 1)  # one token holds half of the mass
    draws = [Draw(0, SamplingRule(key=key, temperature=1), ()) for key in range(count)]
    tail = [token for token in sample(backend, logits, vocab, draws)["token"] if token]
    assert stats.binomtest(len(tail), count).pvalue > 1e-3
    assert stats.kstest(tail, stats.uniform(0, vocab).cdf).pvalue > 1e-3


def test_the_noise_is_finite_gumbel_and_uncorrelated():
    rows = np.stack([noise.gumbel(1, position, 128_000) for position in range(200)])
    assert np.isfinite(rows).all()
    assert stats.kstest(rows[:4].ravel(), stats.gumbel_r.cdf).pvalue > 1e-3
    neighbours = np.corrcoef([rows[0, :-1], rows[0, 1:], rows[1, :-1], noise.gumbel(2, 0, 127_999)])
    assert np.abs(neighbours - np.eye(4)).max() < 0.012  # four standard errors


def test_ties_go_to_the_lowest_id_and_nan_never_wins(cpu):
    backend, logits = cpu(1), torch.zeros(3, 50)
    logits[0, [44, 19, 35]] = 2
    logits[1, :30] = torch.nan
    logits[2] = torch.nan
    assert sample(backend, logits, 50, [Draw(row, SamplingRule()) for row in range(3)])["token"].tolist() == [19, 30, 0]


def check_nan_is_reported(backend, vocab):
    logits = torch.randn(4, vocab + 3, generator=torch.Generator().manual_seed(0))
    logits[0, vocab:] = logits[1, 0] = logits[2, vocab - 1] = logits[3] = torch.nan  # the first only in its padding
    expected = [False, True, True, True]
    for rule in (SamplingRule(), SamplingRule(temperature=1), SamplingRule(temperature=1, top_k=3, top_p=0.5)):
        choices = sample(backend, logits, vocab, [Draw(row, rule) for row in range(4)])
        assert (choices["confidence"] == NAN_CONFIDENCE).tolist() == expected
        assert all(0 <= token < vocab for token in choices["token"])
    scores = score(backend, logits, vocab, [(row, 1, 2) for row in range(4)])
    assert [bool(np.isnan(one.logprob)) for one in scores] == expected


@pytest.mark.parametrize("vocab", [5, 1003])
def test_a_nan_anywhere_in_a_row_is_reported(cpu, vocab):
    for backend in (cpu(1), ReferenceBackend()):
        check_nan_is_reported(backend, vocab)


@pytest.mark.parametrize("vocab", [2, 1003])
def test_scores_match_the_reference(cpu, vocab):
    torch.manual_seed(0)
    logits = (4 * torch.randn(8, vocab + 7)).round(decimals=1)  # with ties
    questions = [(row, row * 131 % vocab, [0, 1, 5, 20][row % 4]) for row in range(8)]
    results = (score(b, logits, vocab, questions) for b in (cpu(2), ReferenceBackend()))
    for actual, expected in zip(*results, strict=True):
        assert len(actual.top) == len(expected.top)
        assert np.array(actual.ranked()) == pytest.approx(np.array(expected.ranked()), abs=1e-5)


def test_a_token_outside_the_vocabulary_is_refused_before_it_reaches_a_kernel(cpu):
    backend = cpu(1)
    with pytest.raises(ValueError, match="token ids"):
        sample(backend, torch.zeros(1, 9), 9, [Draw(0, SamplingRule(bias=LogitBias({9: 1})), ())])
