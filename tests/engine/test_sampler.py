"""The sampler against the textbook method: sort, cut, renormalize."""

import numpy as np
import pytest

from nexamux.engine.request import Sampling
from nexamux.engine.sampler import Sampler
from nexamux.errors import ModelError


@pytest.fixture(params=["portable", "avx2", "avx512"], autouse=True)
def isa_cap(request, monkeypatch):
    monkeypatch.setenv("NEXAMUX_ISA", request.param)


def sorted_distribution(logits, settings):
    order = np.argsort(-logits, kind="stable")[: settings.top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / settings.temperature)
    before = (np.cumsum(weights) - weights) / weights.sum()
    weights[1:] *= (before[1:] < settings.top_p) & (weights[1:] >= settings.min_p)
    probabilities = np.zeros(len(logits))
    probabilities[order] = weights / weights.sum()
    return probabilities


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.4},
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.02},
    ],
    ids=str,
)
def test_draws_follow_the_cut_distribution(options):
    draws = 4000
    logits = np.random.default_rng(1).normal(0, 2.5, 2503).astype(np.float32)
    settings = Sampling(seed=3, **options)
    sampler = Sampler(settings)
    counts = np.bincount([sampler.choose(logits, [0]) for _ in range(draws)], minlength=len(logits))
    expected = sorted_distribution(logits, settings)
    assert not counts[expected == 0].any()
    assert counts[expected > 0.005].all()
    order = np.argsort(-logits)
    # Kolmogorov-Smirnov at a level of 1e-4.
    assert np.abs(np.cumsum(counts[order] / draws - expected[order])).max() < 2.23 / draws**0.5


def test_a_seed_fixes_the_draws():
    def draws(seed):
        sampler = Sampler(Sampling(seed=seed))
        return [sampler.choose(np.zeros(1000, np.float32), [0]) for _ in range(8)]

    assert draws(5) == draws(5)
    assert len({tuple(draws(seed)) for seed in (5, -5, 6, None)}) == 4


def test_penalties_and_bias_move_the_greedy_choice():
    logits = np.array([3.0, 2.5, 1.0, -1.0], np.float32)

    def choices(prompt, **options):
        sampler = Sampler(Sampling(temperature=0, **options))
        return [sampler.choose(logits, prompt) for _ in range(4)]

    assert choices([0]) == [0, 0, 0, 0]
    assert choices([0], repeat_penalty=1.5) == [1, 1, 1, 1]
    assert choices([0] + [3] * 64, repeat_penalty=1.5) == [0, 0, 0, 0]
    assert choices([0], presence_penalty=1) == [0, 1, 0, 0]
    assert choices([0], frequency_penalty=0.9) == [0, 1, 0, 1]
    assert choices([0], logit_bias={3: 5.0}) == [3, 3, 3, 3]


def test_scores_are_the_log_softmax():
    logits = np.random.default_rng(2).normal(0, 4, 50_001).astype(np.float32)
    exact = logits.astype(np.float64) - np.log(np.exp(logits.astype(np.float64)).sum())
    score = Sampler(Sampling()).score(logits, 77, 20)
    assert score.logprob == pytest.approx(exact[77], abs=1e-5)
    assert [token for token, _ in score.top] == list(np.argsort(-logits)[:20])
    assert [logprob for _, logprob in score.top] == pytest.approx(np.sort(exact)[::-1][:20], abs=1e-5)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 5}], ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_an_error(options, bad):
    logits = np.arange(100, dtype=np.float32)
    logits[41] = bad
    with pytest.raises(ModelError, match="not finite"):
        Sampler(Sampling(**options)).choose(logits, [0])


def only_largest(logits, count):
    kept = np.argsort(-logits, kind="stable")[:count]
    row = np.full_like(logits, -np.inf)
    row[kept] = logits[kept]
    return row


@pytest.mark.parametrize(
    "narrowing", [{"temperature": 0}, {"top_k": 1}, {"top_k": 5, "top_p": 0.9, "min_p": 0.05}]
)
@pytest.mark.parametrize(
    "lowering",
    [
        {},
        {"repeat_penalty": 3},
        {"presence_penalty": 2, "frequency_penalty": 1},
        {"logit_bias": {0: -9, 1: -9}},
    ],
    ids=str,
)
def test_the_candidates_asked_for_give_the_same_tokens_as_whole_rows(narrowing, lowering):
    """Each row favours the same tokens, so penalties fall on the largest; rounding makes ties."""
    settings, rng = Sampling(seed=1, **narrowing, **lowering), np.random.default_rng(0)
    whole, partial, tokens = Sampler(settings), Sampler(settings), [3, 4]
    for _ in range(10):
        count = partial.candidates(4)
        assert 0 < count < 200
        for _ in range(4):
            logits = np.round(np.linspace(8, 0, 300) + rng.normal(0, 0.1, 300), 1).astype(np.float32)
            token = whole.choose(logits, tokens)
            assert partial.choose(only_largest(logits, count), tokens) == token
            tokens.append(token)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"repeat_penalty": 0.9},
        {"presence_penalty": -1},
        {"frequency_penalty": -1},
        {"logit_bias": {1: 1}},
    ],
)
def test_sampling_that_may_reach_any_token_asks_for_whole_rows(options):
    assert Sampler(Sampling(**{"top_k": 5} | options)).candidates(1) == 0


class Allowing:
    def __init__(self, mask):
        self.allows, self.allowed = mask.__getitem__, lambda: mask


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0}, {"top_k": 40}, {"top_p": 0.5}, {"min_p": 0.5}], ids=str
)
def test_a_constraint_leaves_only_its_tokens_however_unlikely(options):
    logits, mask = np.linspace(200, -200, 3000, dtype=np.float32), np.zeros(3000, bool)
    mask[[2997, 2998]] = True
    sampler = Sampler(Sampling(seed=0, **options))
    assert {sampler.choose(logits, [0], Allowing(mask)) for _ in range(50)} <= {2997, 2998}


def test_a_constraint_keeps_the_odds_between_the_tokens_that_it_allows():
    logits, sampler = np.log(np.float32([0.4, 0.45, 0.15])), Sampler(Sampling(seed=0))
    drawn = [sampler.choose(logits, [0], Allowing(np.array([False, True, True]))) for _ in range(3000)]
    assert np.bincount(drawn) / 3000 == pytest.approx([0, 0.75, 0.25], abs=0.03)


@pytest.mark.parametrize("options", [{}, {"top_p": 0.8}, {"min_p": 0.1, "logit_bias": {7: 0.5}}], ids=str)
def test_another_machine_draws_the_same_token(options):
    sampler, tokens = Sampler(Sampling(seed=2, **options)), [3]
    logits, chooser = np.linspace(2, 0, 50, dtype=np.float32), sampler.chooser()
    for _ in range(30):
        there = chooser(logits, len(tokens))
        tokens.append(sampler.choose(logits, tokens))
        assert tokens[-1] == there
    assert len(set(tokens)) > 8 and Sampler(Sampling(repeat_penalty=1.1)).chooser() is None
