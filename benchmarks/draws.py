"""Races random draws against NumPy's: its own streams when compiled, and those of `nf.random`.

python benchmarks/draws.py [--seconds 0.3]
"""

import argparse
import functools

import numpy as np
from timing import print_summary, seconds_per_call

import numfuse as nf

COUNT = 300_000
ITEMS = np.random.default_rng(0).standard_normal(COUNT)


def chain_binomial(rng, days):
    total = 0
    for _ in range(days):
        total += rng.binomial(10, 0.3)
    return total


def markov_chain(rng, moves):
    state, visits = 0, np.zeros(len(moves))
    for _ in range(2000):
        state = rng.choice(len(moves), p=moves[state])
        visits[state] += 1
    return visits


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


# A function of a NumPy stream, and its other argument.
STREAMS = {
    "binomials in a loop": (chain_binomial, 2000),
    "a Markov chain": (markov_chain, np.full((5, 5), 0.2)),
    "normal": (lambda rng, x: rng.normal(x, 2), ITEMS),
    "exponential": (lambda rng, x: rng.exponential(2, x.shape), ITEMS),
    "gamma": (lambda rng, x: rng.gamma(2.5, 1, x.shape), ITEMS),
    "permutation": (lambda rng, x: rng.permutation(x), ITEMS),
    "weighted choice": (lambda rng, p: rng.choice(len(p), len(p), p=p), softmax(ITEMS)),
}
POISSON = (nf.random.poisson, lambda rng, rates: rng.poisson(rates))
# A function of a key, its like on a `Generator`, and their other argument.
KEYS = {
    "categorical": (
        lambda key, logits: nf.random.categorical(key, logits, shape=(5000,)),
        lambda rng, logits: rng.choice(len(logits), 5000, p=softmax(logits)),
        ITEMS[:5000],
    ),
    "ten distinct picks": (
        lambda key, items: nf.random.choice(key, items, (10,), replace=False),
        lambda rng, items: rng.choice(items, 10, replace=False),
        ITEMS,
    ),
    "poisson, low rate": (*POISSON, np.full(COUNT, 0.5)),
    "poisson, high rate": (*POISSON, np.full(COUNT, 50.0)),
    "dirichlet": (
        lambda key, alpha: nf.random.dirichlet(key, alpha, (20_000,)),
        lambda rng, alpha: rng.dirichlet(alpha, 20_000),
        np.array([0.5, 1, 2, 3, 9]),
    ),
}


def races():
    """Each one's name, the compiled call and NumPy's."""
    for rng in (np.random.default_rng(0), np.random.RandomState(0)):
        for name, (function, argument) in STREAMS.items():
            pair = (nf.jit(function, strict=True), function)
            calls = (functools.partial(one, rng, argument) for one in pair)
            yield f"{type(rng).__name__}: {name}", *calls
    for name, (keyed, plain, argument) in KEYS.items():
        ours = functools.partial(nf.jit(keyed, strict=True), nf.random.key(0), argument)
        yield (
            f"nf.random: {name}",
            ours,
            functools.partial(plain, np.random.default_rng(0), argument),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3)
    seconds, ratios = parser.parse_args().seconds, []
    print(f"{'draws':36}{'numfuse µs':>12}{'x NumPy':>10}")
    for name, *calls in races():
        ours, theirs = (seconds_per_call(call, seconds) for call in calls)
        ratios.append(theirs / ours)
        print(f"{name:36}{ours * 1e6:12.1f}{ratios[-1]:10.2f}", flush=True)
    print_summary("Over NumPy", ratios)


if __name__ == "__main__":
    main()
