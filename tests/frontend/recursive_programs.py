"""Recursive programs, each with arguments for it."""

# ruff: noqa: RUF005

import functools

import numpy as np

rng = np.random.default_rng(0)
PROGRAMS = {}


def case(*arguments):
    def register(function):
        PROGRAMS[function] = arguments
        return function

    return register


@case(np.int64(9))
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@case(np.int64(2), np.int64(3))
def ackermann(m, n):
    if m == 0:
        return n + 1
    if n == 0:
        return ackermann(m - 1, 1)
    return ackermann(m - 1, ackermann(m, n - 1))


@case(rng.random((6, 6)) > 0.2)
def flood_fill(land):
    seen = np.zeros(land.shape, bool)

    def visit(i, j):
        if i < 0 or j < 0 or i >= land.shape[0] or j >= land.shape[1]:
            return 0
        if seen[i, j] or not land[i, j]:
            return 0
        seen[i, j] = True
        return 1 + visit(i + 1, j) + visit(i - 1, j) + visit(i, j + 1) + visit(i, j - 1)

    sizes = []
    for i in range(land.shape[0]):
        for j in range(land.shape[1]):
            if land[i, j] and not seen[i, j]:
                sizes.append(visit(i, j))
    return sizes


def find(p, i):
    if p[i] != i:
        p[i] = find(p, p[i])
    return p[i]


@case(np.arange(50), rng.integers(0, 50, (40, 2)))
def union_find(p, edges):
    for a, b in edges:
        p[find(p, a)] = find(p, b)


def _quicksort(a, lo, hi):
    if lo < hi:
        pivot = a[hi]
        i = lo
        for j in range(lo, hi):
            if a[j] < pivot:
                a[i], a[j] = a[j], a[i]
                i += 1
        a[i], a[hi] = a[hi], a[i]
        _quicksort(a, lo, i - 1)
        _quicksort(a, i + 1, hi)


@case(rng.random(20))
def quicksort(a):
    _quicksort(a, 0, len(a) - 1)


@case(rng.random(20))
def quicksort_of_views(a):
    if len(a) < 2:
        return
    i = 0
    for j in range(len(a) - 1):
        if a[j] < a[-1]:
            a[i], a[j] = a[j], a[i]
            i += 1
    a[i], a[-1] = a[-1], a[i]
    quicksort_of_views(a[:i])
    quicksort_of_views(a[i + 1 :])


@case(rng.random(20))
def quicksort_by_masks(a):
    if len(a) < 2:
        return a
    p = a[len(a) // 2]
    return np.concatenate([quicksort_by_masks(a[a < p]), a[a == p], quicksort_by_masks(a[a > p])])


@case(rng.random(21))
def merge_sort(a):
    if len(a) <= 1:
        return a
    m = len(a) // 2
    left, right = merge_sort(a[:m]), merge_sort(a[m:])
    out = np.empty(len(a))
    i = j = 0
    for k in range(len(a)):
        if j >= len(right) or (i < len(left) and left[i] <= right[j]):
            out[k] = left[i]
            i += 1
        else:
            out[k] = right[j]
            j += 1
    return out


@case(rng.random(21))
def merge_sort_of_copies(a):
    if len(a) > 1:
        m = len(a) // 2
        left, right = a[:m].copy(), a[m:].copy()
        merge_sort_of_copies(left)
        merge_sort_of_copies(right)
        i = j = 0
        for k in range(len(a)):
            if j >= len(right) or (i < len(left) and left[i] <= right[j]):
                a[k] = left[i]
                i += 1
            else:
                a[k] = right[j]
                j += 1


@case(4)
def queens(n):
    cols = np.zeros(n, bool)
    d1 = np.zeros(2 * n, bool)
    d2 = np.zeros(2 * n, bool)
    count = 0

    def place(r):
        nonlocal count
        if r == n:
            count += 1
            return
        for c in range(n):
            if cols[c] or d1[r + c] or d2[r - c + n]:
                continue
            cols[c] = d1[r + c] = d2[r - c + n] = True
            place(r + 1)
            cols[c] = d1[r + c] = d2[r - c + n] = False

    place(0)
    return count


def simpson(f, a, b, tol, fa, fm, fb, depth=0):
    m = (a + b) / 2
    left, right = f((a + m) / 2), f((m + b) / 2)
    whole = (b - a) / 6 * (fa + 4 * fm + fb)
    two = (b - a) / 12 * (fa + 4 * left + 2 * fm + 4 * right + fb)
    if abs(two - whole) < 15 * tol or depth > 40:
        return two
    return simpson(f, a, m, tol / 2, fa, left, fm, depth + 1) + simpson(
        f, m, b, tol / 2, fm, right, fb, depth=depth + 1
    )


def quad(f, a, b, tol):
    return simpson(f, a, b, tol, f(a), f((a + b) / 2), f(b))


@case(np.array([3.0]))
def integral(w):
    return quad(lambda x: np.sin(w[0] * x * x), 0.0, 2.0, 1e-3)


@case(np.array([3.0]))
def double_integral(w):
    return quad(lambda y: quad(lambda x: np.sin(w[0] * x * y), 0.0, 1.0, 1e-3), 0.0, 1.0, 1e-3)


def even(n):
    return True if n == 0 else odd(n - 1)


def odd(n):
    return False if n == 0 else even(n - 1)


@case(np.array([7, 10, 31]))
def parity(x):
    return [even(v) for v in x]


class Tree:
    def __init__(self):
        self.left = np.array([1, 3, -1, -1, -1])
        self.right = np.array([2, 4, -1, -1, -1])
        self.v = np.arange(5.0)
        self.visits = 0

    def walk(self, i, out):
        if i < 0:
            return 0, 0.0
        self.visits += 1
        h, t = self.walk(self.left[i], out)
        out.append(self.v[i])
        g, u = self.walk(self.right[i], out)
        return 1 + max(h, g), t + u + self.v[i]


@case(Tree())
def tree_walk(t):
    out = []
    return t.walk(0, out), out


@case(np.array([3, 1, 4, 5, 9, 6]))
def subsets(w):
    path = []
    best = [0]
    found = []

    def go(i, total):
        if total == 17:
            found.append(len(path))
            best[0] += sum(path)
            return
        for j in range(i, len(w)):
            if total + w[j] <= 17:
                path.append(j)
                go(j + 1, total + w[j])
                path.pop()

    go(0, 0)
    return found, best


@case(np.int64(12))
def default_memo(n, cache=None):
    if cache is None:
        cache = {}
    if n in cache:
        return cache[n]
    r = 1 if n < 2 else default_memo(n - 1, cache) + default_memo(n - 2, cache)
    cache[n] = r
    return r


@case(np.arange(12.0) % 5)
def cached(cost):
    @functools.lru_cache(None)
    def best(i):
        return 0.0 if i >= len(cost) else cost[i] + min(best(i + 1), best(i + 2))

    return best(0)


@case(rng.random(16) + 0j)
def fft(x):
    n = len(x)
    if n == 1:
        return x
    e, o = fft(x[::2]), fft(x[1::2])
    t = np.exp(-2j * np.pi * np.arange(n // 2) / n) * o
    return np.concatenate([e + t, e - t])


def solve(b):
    for i in range(4):
        for j in range(4):
            if b[i, j] == 0:
                for v in range(1, 5):
                    if not ((b[i] == v).any() or (b[:, j] == v).any()):
                        b[i, j] = v
                        if solve(b):
                            return True
                        b[i, j] = 0
                return False
    return True


@case(np.array([[0, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0], [3, 0, 0, 0]]))
def sudoku(b):
    return solve(b)


def dive(a, i):
    a[i] += 1
    if a[i] > 0:
        dive(a, i + 1)
    a[i] = -5


@case(np.ones(20))
def failing(a):
    dive(a, 0)


@case(np.ones(20))
def caught_outside(a):
    try:
        dive(a, 0)
    except IndexError:
        return a.sum()
    return -1.0


def down(n):
    return 0 if n == 0 else 1 + down(n - 1)


@case(np.int64(5000))
def too_deep(n):
    return down(n)


@case(np.int64(5000))
def too_deep_and_caught(n):
    try:
        return down(n)
    except RecursionError:
        return -1


@case(np.array([0, 2, 4, 5, 5, 5, 5]), np.array([1, 2, 3, 4, 5]))
def sum_of_generator(ptr, kids):
    def size(u):
        return 1 + sum(size(v) for v in kids[ptr[u] : ptr[u + 1]])

    return size(0)


@case([5, 3, 8, 1, 9, 2, 7, 3, 0, 11, 4])
def quicksort_of_lists(xs):
    if len(xs) <= 1:
        return xs
    p = xs[0]
    return (
        quicksort_of_lists([x for x in xs[1:] if x < p])
        + [p]
        + quicksort_of_lists([x for x in xs[1:] if x >= p])
    )


@case(np.array([1, -2, 1, 3, -3, 2, -1, 5, -3, 2, -2, -2, 4, 0]))
def parser(t):
    pos = 0

    def expr():
        nonlocal pos
        v = term()
        while t[pos] == -1:
            pos += 1
            v = v + term()
        return v

    def term():
        nonlocal pos
        pos += 1
        if t[pos - 1] == -2:
            return -term()
        if t[pos - 1] == -3:
            return 2 * expr()
        return t[pos - 1]

    out = 0
    while pos < len(t) - 1:
        out = out * 3 + expr()
    return out


@case(rng.random(11))
def swapping_buffers(a):
    def sort(src, dst, lo, hi):
        if hi - lo < 2 or src[lo] > 2:
            return
        m = (lo + hi) // 2
        sort(dst, src, lo, m)
        sort(dst, src, m, hi)
        i, j = lo, m
        for k in range(lo, hi):
            if j >= hi or (i < m and src[i] <= src[j]):
                dst[k] = src[i]
                i += 1
            else:
                dst[k] = src[j]
                j += 1

    sort(a.copy(), a, 0, int(len(a) + 0 * a[0]))


@case(rng.random((3, 3)) / 2, np.int64(13))
def matrix_power(m, n):
    if n == 1:
        return m
    h = matrix_power(m, n // 2)
    h = h @ h
    return h @ m if n % 2 else h


@case(np.array([1, 2, 3]))
def permutations(a):
    out = []

    def go(k):
        if k == len(a) or a[0] < 0:
            out.append(a.copy())
            return
        for i in range(k, len(a)):
            a[k], a[i] = a[i], a[k]
            go(k + 1)
            a[k], a[i] = a[i], a[k]

    go(int(a[0]) - 1)
    return np.array(out)


@case(rng.random((4, 4)))
def shortest_tour(d):
    best = np.inf
    tour = []

    def go(path, cost):
        nonlocal best, tour
        if cost >= best:
            return
        if len(path) == len(d):
            best = cost
            tour = list(path)
            return
        for c in range(len(d)):
            if c not in path:
                go(path + [c], cost + d[path[-1], c])

    go([0], 0.0)
    return best, tour


@case(np.array([1.0, 2.0]))
def doubled(x):
    return x if x[0] > 100 else doubled(x * 2)


@case(np.array([1000.0, 2.0]))
def returns_its_argument(x):
    y = doubled(x)
    y[1] = 7
    return y is x
