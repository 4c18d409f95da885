"""The random programs with control flow, under `vmap` and under both modes of differentiation.

Compiled, a program uses the transform. Run by Python, it uses the transform's definition.
"""

import random

import numpy as np
from properties.cases import Case
from properties.control_programs import Generator
from properties.loop_programs import LoopGenerator

MAPPED = """
def fresh(*args):
    copies = [item.copy() if np.ndim(item) else item for item in args]
    total, c, r, grown, i, j, s, t = inner(*copies)
    return total, c, r, grown.sum() + len(grown), np.float64(i + j + s + t)

def program(*args):
    if nf.is_compiling():
        return nf.vmap(fresh, AXES)(*args)
    items = [[x if axis is None else x[at] for x, axis in zip(args, AXES)] for at in range(3)]
    return tuple(map(np.stack, zip(*(fresh(*item) for item in items))))
"""

SLOPES = """
def score(point, order, i):
    a, b, p, q, s = point
    total, c, r, grown, i, j, s, t = inner(a.copy(), b.copy(), p.copy(), q.copy(), order, i, s)
    return np.sin(total + 2 * c).sum() + np.cos(r).sum() + np.sin(grown).sum() + s * t

def program(point, direction, order, i):
    if nf.is_compiling():
        forward = nf.jvp(lambda point: score(point, order, i), (point,), (direction,))[1]
        parts = zip(nf.grad(score)(point, order, i), direction)
        return np.array([forward, sum(np.sum(part * along) for part, along in parts)])

    def moved(step):
        return score([x + step * along for x, along in zip(point, direction)], order, i)

    here, before, after = moved(0), moved(-1e-8), moved(1e-8)
    slope = (after - before) / 2e-8
    is_smooth = abs(after + before - 2 * here) < 1e-11 * max(abs(slope), 10)
    return np.full(2, slope if is_smooth else np.nan)
"""


def _inner(seed):
    generator = (LoopGenerator if seed % 3 == 0 else Generator)(seed)
    generator.dtypes, generator.calls = (np.float64,), 1
    case = generator.case()
    return generator, case.source.replace("def program(", "def inner(", 1), case


def mapped_program(seed):
    generator, source, case = _inner(seed)
    choose = random.Random(seed)
    n, m = case.calls[0][2].shape
    items = [generator.arguments(n, m, np.float64, 0) for _ in range(3)]
    axes = [choose.choice([0, 0, None]) for _ in items[0]]
    axes[choose.randrange(4)], axes[5] = 0, None  # A Python int stays one.
    columns = zip(zip(*items, strict=True), axes, strict=True)
    arguments = tuple(column[0] if axis is None else np.stack(column) for column, axis in columns)
    return Case(source + MAPPED.replace("AXES", repr(tuple(axes))), [arguments])


def differentiated_program(seed):
    generator, source, case = _inner(seed)
    *arrays, order, i, s = case.calls[0]
    # Away from whole numbers, few comparisons are ties and few remainders wrap.
    point = tuple(x + generator.rng.uniform(0.1, 0.9, np.shape(x)) for x in (*arrays, s))
    direction = tuple(generator.rng.uniform(-1, 1, np.shape(x))[()] for x in point)
    direction = (*direction[:4], np.float64(direction[4]))
    return Case(source + SLOPES, [(point, direction, order, i)], tolerance=1e-4)
