"""Keys, the generator's known answers, and each distribution's shape."""

import numpy as np
import pytest
from harness import check
from scipy import special, stats

import numfuse as nf
from numfuse import random
from numfuse.random._keys import threefry
from numfuse.random._quantile import normal_quantile

pytestmark = pytest.mark.filterwarnings("error")
KEY = random.key(42)
COUNT = 50_000
UNLIKELY = 1e-4


@pytest.mark.parametrize(
    ("key", "counter", "answer"),
    [  # The known answers that Random123 publishes for threefry2x32 with 20 rounds.
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((2**32 - 1, 2**32 - 1), (2**32 - 1, 2**32 - 1), (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_published_answers(key, counter, answer):
    assert threefry(np.uint32(key), *np.uint32(counter)) == answer


def test_the_stream_is_jax_s():
    assert random.key(2**40 + 3).tolist() == [256, 3]
    assert random.split(KEY).tolist() == [[1832780943, 270669613], [64467757, 2916123636]]
    assert random.fold_in(KEY, 7).tolist() == [2547012911, 1371500959]
    assert random.bits(KEY, 3).tolist() == [2098992034, 2919706841, 2646866425]
    np.testing.assert_allclose(random.uniform(KEY, 3), [0.48870957, 0.6797972, 0.6162715], 1e-7)
    np.testing.assert_allclose(random.normal(KEY, 3), [-0.02830462, 0.4671318, 0.2957029], 1e-6)


def test_the_normal_quantile_is_accurate_far_into_the_tail():
    tail = np.concatenate([np.logspace(-300, -1, 500), np.linspace(0.05, 0.49, 100)])
    np.testing.assert_allclose(normal_quantile(tail - 0.5, tail), special.ndtri(tail), 1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "options", "law"),
    [
        ("uniform", {"minval": -1, "maxval": 3}, stats.uniform(-1, 4)),
        ("normal", {}, stats.norm),
        ("truncated_normal", {"lower": -1, "upper": 2}, stats.truncnorm(-1, 2)),
        ("truncated_normal", {"lower": 9, "upper": np.inf}, stats.truncnorm(9, np.inf)),
        ("exponential", {}, stats.expon),
        ("gumbel", {}, stats.gumbel_r),
        ("laplace", {}, stats.laplace),
        ("logistic", {}, stats.logistic),
        ("cauchy", {}, stats.cauchy),
        ("gamma", {"a": 0.3}, stats.gamma(0.3)),
        ("gamma", {"a": 4}, stats.gamma(4)),
        ("beta", {"a": 0.5, "b": 3}, stats.beta(0.5, 3)),
    ],
)
def test_continuous_distributions(name, options, law, dtype):
    draw = getattr(random, name)
    draws = draw(KEY, shape=(COUNT // 10, 10), dtype=dtype, **options)
    assert (draws.shape, draws.dtype) == ((COUNT // 10, 10), dtype)
    assert stats.kstest(draws.ravel(), law.cdf).pvalue > UNLIKELY
    assert type(draw(KEY, dtype=dtype, **options)) is dtype


@pytest.mark.parametrize("word", [0, -1])
def test_the_most_extreme_bits_give_finite_values(word, monkeypatch):
    extreme = lambda key, shape, dtype: np.array([word]).astype(dtype)  # noqa: E731
    monkeypatch.setattr(random._continuous, "bits", extreme)
    for dtype in (np.float32, np.float64):
        assert 0 <= random.uniform(KEY, 1, dtype) < 1
        assert np.isfinite(random.truncated_normal(KEY, -np.inf, np.inf, 1, dtype))
        for name in ("normal", "exponential", "gumbel", "laplace", "logistic", "cauchy"):
            assert np.isfinite(getattr(random, name)(KEY, 1, dtype)), name


def test_multivariate_normal():
    cov = np.array([[2.0, -0.8], [-0.8, 1.0]])
    draws = random.multivariate_normal(KEY, [1, -2], cov, (COUNT,))
    np.testing.assert_allclose(draws.mean(0), [1, -2], atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), cov, atol=0.05)


def test_dirichlet_survives_concentrations_whose_gamma_draws_underflow():
    draws = random.dirichlet(KEY, [1e-4, 3e-4], 5000)
    np.testing.assert_allclose(draws.sum(-1), 1, 1e-6)
    np.testing.assert_allclose(draws.mean(0), [0.25, 0.75], atol=0.02)


@pytest.mark.parametrize("rate", [0.7, 9.5, 10, 300, 1e9])
def test_poisson(rate):
    law = stats.poisson(rate)
    edges = np.unique(law.ppf(np.linspace(0.002, 0.998, 40)))
    counts = np.bincount(np.searchsorted(edges, random.poisson(KEY, rate, COUNT)))
    assert stats.chisquare(counts, COUNT * np.diff([0, *law.cdf(edges), 1])).pvalue > UNLIKELY


def test_rejection_compiles():
    def draws(key, rates):
        return random.poisson(key, rates), random.beta(key, rates + 0.5, 2)

    check(draws, KEY, np.array([0, 0.5, 8, 40, 1e4]), backends=["reference"])


@pytest.mark.thorough
def test_large_arrays_are_drawn_in_batches():
    def draws(key, rates):
        return random.poisson(key, rates), random.gamma(key, rates / 9, dtype=np.float64)

    check(draws, KEY, np.linspace(9, 12, 4200).reshape(6, -1), backends=["cpu"])


def test_draws_that_share_their_logits():
    logits = np.array([[0, -np.inf, 1, 1, -2], [-np.inf, 3, 0, np.inf, -np.inf]])
    draws = random.categorical(KEY, logits, shape=(COUNT, 2))
    counts, chances = np.bincount(draws[:, 0]), special.softmax(logits[0])
    assert counts[1] == 0 and np.all(draws[:, 1] == 3)
    assert stats.chisquare(counts[chances > 0], COUNT * chances[chances > 0]).pvalue > UNLIKELY
    shared = lambda key, logits: random.categorical(key, logits, shape=(9, 2))  # noqa: E731
    check(shared, KEY, logits, backends=["reference"])


def test_a_sparse_sample_is_distinct_and_uniform():
    picks = np.array([random.choice(key, 320, 20, False) for key in random.split(KEY, 200)])
    assert all(len(set(row)) == 20 for row in picks.tolist())
    assert stats.chisquare(np.bincount(picks.ravel() // 8)).pvalue > UNLIKELY
    check(lambda key: random.choice(key, 320, 20, False), KEY, backends=["reference"])


def test_a_gamma_draw_moves_with_its_quantile():
    def total(a):
        return random.gamma(KEY, a, dtype=np.float64).sum()

    a = np.repeat([0.05, 0.9, 1, 7, 5000], 20)
    quantiles = special.gammainc(a, random.gamma(KEY, a, dtype=np.float64))
    more, less = (special.gammaincinv(a * factor, quantiles) for factor in (1 + 1e-6, 1 - 1e-6))
    np.testing.assert_allclose(nf.grad(total)(a), (more - less) / (2e-6 * a), 1e-6)


WEIGHTS = np.array([0.1, 0.6, 0.3])


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (lambda: random.bernoulli(KEY, 0.3, COUNT), [0.7, 0.3]),
        (lambda: (random.rademacher(KEY, COUNT) + 1) // 2, [0.5, 0.5]),
        (lambda: random.randint(KEY, COUNT, -3, 4) + 3, [1 / 7] * 7),
        (lambda: random.randint(KEY, COUNT, 0, 256, np.uint8), [1 / 256] * 256),
        # A remainder of 64 bits would favour one residue, or the lowest third, twice over.
        (lambda: random.randint(KEY, COUNT, -(2**63), 2**62, np.int64) % 3, [1 / 3] * 3),
        (lambda: random.randint(KEY, COUNT, -(2**63), 2**62, np.int64) // 2**62 + 2, [1 / 3] * 3),
        (lambda: random.categorical(KEY, np.log(WEIGHTS), shape=COUNT), WEIGHTS),
        (lambda: random.categorical(KEY, np.log(WEIGHTS)[:, None] * np.ones(COUNT), 0), WEIGHTS),
        (lambda: random.choice(KEY, 3, COUNT, p=WEIGHTS * 5), WEIGHTS),
        (lambda: random.choice(KEY, 3, COUNT), [1 / 3] * 3),
        (
            lambda: [random.choice(k, 3, 2, False, WEIGHTS)[0] for k in random.split(KEY, 400)],
            WEIGHTS,
        ),
        (
            lambda: random.permutation(KEY, np.tile([0, 1, 2], (COUNT, 1)), 1, True)[:, 0],
            [1 / 3] * 3,
        ),
    ],
)
def test_discrete_distributions(draw, chances):
    counts = np.bincount(draw())
    assert stats.chisquare(counts, counts.sum() * np.array(chances)).pvalue > UNLIKELY


def test_samples_without_replacement_hold_each_item_once():
    rows = np.arange(40).reshape(20, 2)
    shuffled = random.permutation(KEY, rows)
    assert shuffled.tolist() != rows.tolist() == sorted(shuffled.tolist())
    assert sorted(random.choice(KEY, rows.T, 20, False, axis=1).T.tolist()) == rows.tolist()
    assert sorted(random.choice(KEY, 4, 2, False, [0, 1e-9, 0, 1])) == [1, 3]


def exact_draws(seed, step):
    first, second = random.split(random.fold_in(random.key(seed), step))
    return (
        random.bits(first, (3, 7), np.uint64),
        random.uniform(second, 37, minval=-1, maxval=2),
        random.randint(first, (2, 9), -5, step),
        random.bernoulli(second),
        random.permutation(first, 11),
    )


def test_compiled_code_draws_the_same_stream_for_any_seed_and_step():
    fast = check(exact_draws, 1, 2, exact=True)
    for got, want in zip(fast(-7, 2**33 // 5), exact_draws(-7, 2**33 // 5), strict=True):
        np.testing.assert_array_equal(got, want)
    assert fast.cache_info().compiles == 1


def test_every_distribution_compiles():
    def draws(key):
        names = ("normal", "exponential", "gumbel", "laplace", "logistic", "rademacher")
        return (
            [getattr(random, name)(key, 9) for name in names],
            random.cauchy(key, (), np.float64),
            random.truncated_normal(key, -1, np.arange(3.0)),
            random.multivariate_normal(key, np.ones(2), np.eye(2) + 1, 3),
            random.categorical(key, np.log(WEIGHTS), shape=(2, 4)),
            random.choice(key, 3, 5, p=WEIGHTS),
            random.choice(key, WEIGHTS, 2, replace=False, p=WEIGHTS),
            random.choice(key, 9, (2, 2)),
        )

    check(draws, KEY, backends=["reference"])


def test_noise_fuses_into_the_kernel_that_uses_it():
    def noisy(key, x):
        return x + random.normal(key, x.shape)

    x = np.zeros((300, 1000), np.float32)
    loops = check(noisy, KEY, x, backends=["cpu"]).lower(KEY, x).as_text("loops")
    assert loops.count("kernel") == 1


def test_vmap_over_keys_and_gradients_of_parameters():
    keys = random.split(KEY, 5)
    draw = lambda key: random.uniform(key, 3)  # noqa: E731
    mapped = nf.jit(nf.vmap(draw), backend="reference")(keys)
    np.testing.assert_array_equal(mapped, [draw(key) for key in keys])
    slope = nf.grad(lambda high: random.uniform(KEY, 3, maxval=high).sum())
    np.testing.assert_allclose(nf.jit(slope, backend="reference")(2.0), draw(KEY).sum(), 1e-6)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: random.normal(0), TypeError, "expected a key"),
        (lambda: random.normal(random.split(KEY, 3)), ValueError, r"one key.*\(3, 2\)"),
        (lambda: random.key(1.5), TypeError, "`seed`"),
        (lambda: random.key(2**70), TypeError, "64 bits"),
        (lambda: random.fold_in(KEY, np.arange(2)), TypeError, "`data`"),
        (lambda: random.uniform(KEY, (-1, -1)), ValueError, "negative"),
        (lambda: random.uniform(KEY, (2**20, 2**20)), ValueError, "at most"),
        (lambda: random.uniform(KEY, (), maxval=np.ones(3)), ValueError, "broadcast"),
        (lambda: random.normal(KEY, dtype=int), TypeError, "float32 or float64"),
        (lambda: random.randint(KEY, (), 3, 3), ValueError, "less than"),
        (lambda: random.randint(KEY, (), 0, 2**40), ValueError, "does not fit"),
        (lambda: random.randint(KEY, (), 0, 2.5), TypeError, "integers"),
        (lambda: random.truncated_normal(KEY, 1, -1), ValueError, "less than"),
        (lambda: random.choice(KEY, 3, 4, replace=False), ValueError, "4 of 3"),
        (lambda: random.gamma(KEY, np.nan), ValueError, "positive and finite"),
        (lambda: random.poisson(KEY, -1), ValueError, "`lam` must be from 0"),
        (lambda: random.choice(KEY, 0), ValueError, "empty"),
        (lambda: random.choice(KEY, 2, p=[-1, 2]), ValueError, "negative"),
        (lambda: random.choice(KEY, 2, 2, False, [0, 1]), ValueError, "too few"),
    ],
)
def test_wrong_arguments_are_explained(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
