import numpy as np
import pytest
from scipy import stats

from dp_gate.audit import epsilon_lower_bound
from dp_gate.audit.evidence import advantage_lower_bound, measure
from dp_gate.errors import InputError


@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "delta", "expected"),
    [(100, 100, 75, 0, 0.702), (1000, 100, 75, 1e-4, 0.673), (100_000, 1510, 1439, 1e-5, 2.676)],
)
def test_bound_matches_the_reference_values(canaries, guesses, correct, delta, expected):
    found = epsilon_lower_bound(canaries=canaries, guesses=guesses, correct=correct, delta=delta)
    assert found == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(("guesses", "correct"), [(0, 0), (100, 0), (100, 55)])
def test_guesses_that_chance_explains_prove_nothing(guesses, correct):
    assert epsilon_lower_bound(canaries=100, guesses=guesses, correct=correct, delta=0) == 0


@pytest.mark.parametrize("wrong", [{"correct": 11}, {"delta": np.nan}, {"confidence": 95}])
def test_impossible_counts_are_bad_input(wrong):
    with pytest.raises(InputError):
        epsilon_lower_bound(**{"canaries": 10, "guesses": 10, "correct": 5, "delta": 0} | wrong)


def edges(score, trials, count=400):
    random = np.random.default_rng(1)
    for _ in range(trials):
        members = random.random(count) < 0.5
        scores = score(members, random)
        yield measure(scores, members, delta=0, confidence=0.9, epsilon_error=0.1, random=random)


def test_trying_many_numbers_of_guesses_raises_no_more_false_alarms():
    """Randomized response is the worst case: its ε of 1 is met exactly."""

    def respond(members, random):
        return (members == (random.random(len(members)) < np.e / (1 + np.e))).astype(float)

    bounds = np.array([edge.epsilon_lower for edge in edges(respond, 100)])
    assert (bounds > 1).mean() <= 0.1
    assert np.median(bounds) > 0.6


@pytest.mark.parametrize("sampled", [1.0, 0.5])
def test_bound_on_the_advantage_is_rarely_above_the_truth_and_not_far_below(sampled):
    """A member is either exposed or looks like the rest, so its chance of that is the advantage."""
    random, truth, bounds = np.random.default_rng(2), sampled / 2, []
    for _ in range(300):
        members = random.random(1000) < 0.5
        scores = (members & (random.random(1000) < truth)).astype(float)
        bounds.append(advantage_lower_bound(scores, members, error=0.1, random=random))
    assert (np.array(bounds) > truth).mean() <= 0.1
    assert np.median(bounds) > truth - 0.08


def test_intervals_cover_the_true_edge_of_a_gaussian_shift():
    found = list(edges(lambda members, random: members + random.normal(size=len(members)), 60))
    advantage, rate = 2 * stats.norm.cdf(0.5) - 1, stats.norm.sf(stats.norm.isf(0.1) - 1)
    for truth, intervals in [
        (advantage, [edge.advantage for edge in found]),
        (rate, [edge.true_positive_rates[0.1] for edge in found]),
    ]:
        assert np.mean([low <= truth <= high for low, _, high in intervals]) >= 0.9
        assert np.mean([point for _, point, _ in intervals]) == pytest.approx(truth, abs=0.025)
        assert np.mean([high - low for low, _, high in intervals]) < 0.4


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_equal_scores_show_no_edge_whatever_the_order_of_the_canaries(value):
    members, random = np.arange(400) < 200, np.random.default_rng(0)
    edge = measure(
        np.full(400, value), members, delta=0, confidence=0.95, epsilon_error=0.05, random=random
    )
    assert edge.epsilon_lower == edge.advantage.low == 0
