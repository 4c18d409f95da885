"""Every kind of stream gives Python's own numbers natively, and is left in Python's state."""

import random
import warnings

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf

words = str.split
X, P = np.array([0.5, 2, 30, 1.5]), np.array([0.1, 0.2, 0.3, 0.4])
STREAMS = {
    "Generator": lambda: np.random.default_rng(1),
    "RandomState": lambda: np.random.RandomState(1),
    "Generator of Philox": lambda: np.random.Generator(np.random.Philox(1)),
    "RandomState of PCG64": lambda: np.random.RandomState(np.random.PCG64(1)),
}
DISTRIBUTIONS = words("""
    normal(1,2) laplace(1,2.5) gumbel(1,2.5) logistic(1,2.5) exponential(3) rayleigh(1.7) wald(1,2)
    gamma(.5,3) gamma(4,3) standard_gamma(1) lognormal(1,.3) beta(.3,.6) beta(2,3) beta(.001,.002)
    chisquare(3) f(3,4) noncentral_chisquare(3,2) noncentral_chisquare(.5,2) noncentral_f(3,4,2)
    pareto(3) power(3) standard_cauchy() standard_t(4) triangular(0,1,3) vonmises(1,2) weibull(2)
    vonmises(9,1e-6) binomial(10,.3) binomial(1000,.7) binomial(0,.5) geometric(.1) geometric(.5)
    hypergeometric(10,20,5) hypergeometric(100,50,90) logseries(.8) negative_binomial(3,.4)
    zipf(2.5) poisson(3) poisson(30) uniform(1,3.3) standard_normal() standard_exponential()
    random()
""")
INTEGERS = words("""
    (n) (-3,n,5) (0,2**40,3) (0,2**64,3,np.uint64) (0,2**32,3,np.uint32) (0,n,99,np.int8) (0,0,0)
    (3,200,99,np.uint8) (-5,40000,99,np.int32) (5,40000,99,np.uint16) (0,2,99,bool) (n,dtype=int)
    (np.arange(4),n) (0,np.arange(1,5),(2,4),np.uint8) (0,1e3) (3,4) (n,size=()) (-2**63,2**63,2)
""")
ARRAYS = words("""
    choice(n) choice([1,2,3]) choice(x,3) choice(n,(2,2),False) choice(x,p=p) choice(4,9,p=p)
    choice(x,3,False,p) choice(x,()) choice(["a","bc"],2) permutation(n) permutation(np.outer(x,p))
    shuffle(x[::-2]) shuffle(x.reshape(2,2)) normal(x,p[:,None]) uniform(-x,n,(2,4)) poisson(x)
    binomial(np.arange(4)*50,p) multinomial(100,p,(2,3)) dirichlet(x) dirichlet(p/20,9)
""")
ONLY_GENERATORS = words("""
    random(3,np.float32) random(dtype="f4") standard_gamma(x,dtype=np.float32) random(out=x)
    standard_exponential(4,"f4","inv") integers(1,n,9,endpoint=True) permuted(np.outer(x,p),axis=0)
    permuted(np.outer(x,p).T) choice(np.outer(x,p),2,axis=1) choice(30,9,False,shuffle=False)
    choice(10001,300,False) multinomial([3,90],p) multivariate_hypergeometric([5,0,9,20],n,3)
    multivariate_hypergeometric([5,0,9,20],30) dirichlet([.01,0,.02,0],9) dirichlet([0,0.])
    shuffle(x.reshape(2,2),1) spawn(2)[1].random()
""")
PYTHONS = words("""
    random() gauss(1,2) getrandbits(5) getrandbits(50) randint(1,n) randrange(2,2**40,n) choice(x)
    choice([1,2,5]) choice(range(3,99,2)) uniform(1,n) triangular(0,3,1) normalvariate(1,2)
    lognormvariate(0,1) expovariate(2) vonmisesvariate(1,2) gammavariate(.5,2) paretovariate(2)
    betavariate(p[1],x[2]) weibullvariate(1,n) sample(range(99),n)[-1] sample([1,2,3,4],2)[1]
    choices(range(4),p,k=2)[1] choices([4,5],k=n)[-1]
""")
BAD = words("""
    normal(0,-x) uniform(0,x[0]*np.inf) poisson(-p) binomial(n,x) beta(p,x-2) triangular(0,x,n)
    choice(n,p=p) choice(x,p=x) choice(4,n,False) choice(n-7) multinomial(n,p*2) dirichlet(-p)
    hypergeometric(2,3,n) geometric(x[1]) zipf(x)
""")
EITHER_BACKEND = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)]
)


def state_of(stream):
    if isinstance(stream, random.Random):
        return stream.getstate()
    is_legacy = isinstance(stream, np.random.RandomState)
    return stream.get_state(legacy=False) if is_legacy else stream.bit_generator.state


def outcome(function, stream, *args):
    """What a call gives or raises, and then all that it may have changed."""
    np.random.seed(5), random.seed(6)
    args = [np.copy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    try:
        result = function(stream, *args)
    except (ValueError, OverflowError, IndexError) as error:
        result = type(error).__name__, str(error)
    return result, args, list(map(state_of, (stream, np.random.mtrand._rand, random._inst)))


def compare(function, make, *args, backend="cpu", calls=1):
    fast, want = nf.jit(function, strict=True, backend=backend), outcome(function, make(), *args)
    for _ in range(calls):
        assert_same(outcome(fast, make(), *args), want, exact=True)


@pytest.fixture
def written(tmp_path):
    """Makes a function, with source, from the lines of its body."""

    def write(*lines):
        path = tmp_path / f"draws{len(list(tmp_path.iterdir()))}.py"
        path.write_text("\n    ".join(["def f(r, x, n, p):", *lines]))
        exec(compile(path.read_text(), path, "exec"), namespace := {"np": np, "__name__": "draws"})
        return namespace["f"]

    return write


def each(calls):
    return f"return [{', '.join(f'r.{call}' for call in calls)}]"


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[pytest.mark.thorough] * (" of " in kind)) for kind in STREAMS],
)
def test_distributions(kind, written):
    sized = [f"{call[:-1]},size=1500)".replace("(,", "(") for call in DISTRIBUTIONS]
    compare(written(each(sized)), STREAMS[kind], X, 7, P)


@EITHER_BACKEND
@pytest.mark.parametrize("kind", ["Generator", "RandomState"])
def test_scalars_integers_and_arrays(kind, backend, written):
    name, own = (
        ("integers", ONLY_GENERATORS) if kind == "Generator" else ("randint", ["randn(2,n)"])
    )
    calls = [*DISTRIBUTIONS, *(name + given for given in INTEGERS), *ARRAYS, *own]
    compare(written(each(calls)), STREAMS[kind], X, 7, P, backend=backend)


@EITHER_BACKEND
def test_the_random_module(backend, written):
    count = 700 if backend == "cpu" else 3  # The Mersenne Twister renews its words on the way.
    steps = [f"    found[at, {column}] = r.{call}" for column, call in enumerate(PYTHONS)]
    start = f"found = np.empty(({count}, {len(steps)}))", f"for at in range({count}):"
    function = written(*start, *steps, "return found")
    compare(function, lambda: random.Random(1), X, 7, P, backend=backend)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Generator", "RandomState"])
def test_bad_parameters_raise_numpys_error(kind, written):
    name = "integers" if kind == "Generator" else "randint"
    for call in [*BAD, f"{name}(n-7)", f"{name}(n,3)", f"{name}(0,n*99,2,np.int8)"]:
        compare(written(each(["normal()", call])), STREAMS[kind], X, 7, P, backend="reference")


@pytest.mark.thorough
def test_sizes_that_are_known_only_at_run_time(written):
    calls = "permutation(x)", "dirichlet(x,n)", "choice(x,n,False)", "shuffle(np.outer(x,x[:n]))"
    fast = nf.jit(function := written(each(calls)), strict=True, backend="reference")
    for size, count in ((5, 2), (7, 3), (9, 9), (0, 0), (0, 2), (3, 5), (4, 0)):
        given = np.arange(1.0, size + 1), count, P
        got, want = (outcome(one, STREAMS["Generator"](), *given) for one in (fast, function))
        assert_same(got, want, exact=True)


def everything_at_once(rng, x, count):
    """It ends with spare Gaussians and a spare half of a word."""
    own, deck = random.Random(count), list(range(9))
    for at in range(count):
        random.shuffle(deck)
        np.random.shuffle(x)
        x[0] += np.random.randn() + random.gauss(0, 1) + own.gauss(0, 1) + rng.integers(9)
        x[1] += (rng if np.random.rand() < 0.5 else np.random.mtrand._rand).random()
        x[at + rng.integers(0, 1, dtype=np.int8)] += deck[0]
    np.random.seed(count)
    return np.random.randn(), own.getrandbits(9)


@pytest.mark.parametrize("count", [3, 5])
def test_states_are_left_as_python_leaves_them_however_the_call_ends(count):
    with warnings.catch_warnings(action="error"):
        compare(everything_at_once, STREAMS["Generator"], X, count, calls=5)


@pytest.mark.parametrize("make", [lambda: random.Random(1), STREAMS["RandomState"]])
def test_a_spare_gaussian_passes_between_python_and_warm_calls(make):
    name = "gauss" if isinstance(make(), random.Random) else "normal"

    def draw(stream):
        return getattr(stream, name)(0, 1)

    fast, got, want = nf.jit(draw, strict=True), make(), make()
    for turn in range(20):
        assert (fast if turn % 3 else draw)(got) == draw(want)
    assert_same(state_of(got), state_of(want), exact=True)


def test_multivariate_normal():
    def draws(rng, cov):
        ways = [
            rng.multivariate_normal(X, cov, 2, method=way) for way in ("svd", "eigh", "cholesky")
        ]
        return ways, np.random.multivariate_normal(X, cov, check_valid="raise")

    fast, cov = nf.jit(draws, strict=True, backend="reference"), np.outer(P, P) + np.diag(X)
    make = STREAMS["Generator"]
    assert_same(outcome(fast, make(), cov), outcome(draws, make(), cov))


def test_a_covariance_that_numpy_warns_about_still_warns():
    fast = nf.jit(lambda rng, cov: rng.multivariate_normal([0, 0], cov), backend="reference")
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = fast(np.random.default_rng(0), cov := np.array([[1, 2], [2, 1.0]]))
        want = np.random.default_rng(0).multivariate_normal([0, 0], cov)
    assert [one.category for one in caught].count(RuntimeWarning) == 2
    assert_same(got, want)


def test_gradients_pass_through_location_and_scale():
    def total(theta):
        rng, old, python = np.random.default_rng(3), np.random.RandomState(3), random.Random(3)
        (a, b), x = theta, 0.0
        for _ in range(3):
            x += rng.normal(a * x, b) + old.uniform(a, b) + python.lognormvariate(a, b)
        return x + (rng.lognormal(a, b, 2) + rng.gamma(2, b) + old.laplace(theta, b)).sum()

    theta = np.array([0.3, 1.2])
    slopes = [(total(theta + step) - total(theta - step)) / 2e-6 for step in np.eye(2) * 1e-6]
    np.testing.assert_allclose(nf.jit(nf.grad(total), backend="reference")(theta), slopes, 1e-6)
    with pytest.raises(nf.CaptureError, match="cannot differentiate"):
        nf.grad(lambda shape: np.random.default_rng(0).gamma(shape))(2.0)
