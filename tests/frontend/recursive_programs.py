"""Recursive programs, each with arguments for it."""

# ruff: noqa: RUF005

import functools

import numpy as np

rng = np.random.default_rng(0)
D = np.array([3, 1, 2])
PROGRAMS = {}
REFUSED = []  # A copy would show in these. Each takes a vector and `D`.


def refused(function):
    REFUSED.append(function)
    return function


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


@case(np.arange(4.0), D)
def aliased_arguments(a, d):

    def go(x, y, n):
        if n == 0:
            return x[0] + y[0]
        x[0] += 1
        z = x.copy()
        return go(z, z, n - 1) + z[0] + go(y, z, n - 1) + y[0]

    return go(a, a, d[0])


@case(np.arange(4.0), D)
def result_is_an_argument(a, d):

    def go(x, n):
        if n == 0:
            return x
        y = x + 1
        r = go(y, n - 1)
        r[0] += 10
        return y if n % 2 else r + y

    return go(a, d[0])


@case(np.arange(4.0), D)
def closure_is_an_argument(a, d):

    def go(x, n):
        if n == 0:
            return x[1]
        a[1] += 1
        return x[1] + go(x if n % 2 else x * 2, n - 1) + x[1]

    return go(a, d[0] + 2)


@case(np.arange(64.0).reshape(8, 8), D)
def quadtree(a, d):

    def go(x):
        if x.max() - x.min() < 10 or len(x) == 1:
            x[:] = x.mean()
            return 1
        h = len(x) // 2
        return go(x[:h, :h]) + go(x[h:, :h]) + go(x[:h, h:]) + go(x[h:, h:])

    return go(a)


@case(np.arange(4.0), D)
def state_array(a, d):
    best = a

    def go(n):
        nonlocal best
        if n == 0:
            best = best + 1
            return 0.0
        old = best
        go(n - 1)
        return old[0] + best[0]

    r = go(d[0])
    best[0] = 5
    return (r, best)


@case(np.arange(4.0), D)
def flag_restored(a, d):
    inside = False
    seen = 0

    def go(n):
        nonlocal inside, seen
        if inside:
            seen += 1
        if n > 0:
            inside = True
            go(n - 1)
            inside = False

    go(d[0])
    return seen


@case(np.arange(4.0), D)
def local_list(a, d):

    def go(xs, n):
        if n == 0:
            xs.append(1)
            return 0
        ys = [n]
        go(ys, n - 1)
        xs.append(len(ys))
        return len(ys)

    z = []
    return (go(z, d[0]), z)


@case(np.arange(4.0), D)
def list_result(a, d):

    def go(n):
        if n == 0:
            return []
        r = go(n - 1)
        r.append(a[n])
        return r

    return go(d[0])


@case(np.arange(4.0), D)
def hanoi(a, d):
    first, spare, last = ([3, 2, 1], [], [])

    def go(n, s, t, v):
        if n:
            go(n - 1, s, v, t)
            t.append(s.pop())
            go(n - 1, v, t, s)

    go(d[0], first, last, spare)
    return (first, spare, last)


@case(np.arange(4.0), D)
def maybe_none(a, d):

    def go(n):
        if n > 3:
            return None
        if a[n] == 2:
            return n
        r = go(n + 1)
        return r if r is not None else go(n + 2)

    return (go(d[1]), go(d[0]))


@case(np.arange(4.0), D)
def raises(a, d):

    def go(n):
        a[n] += 1
        if n == 0:
            raise ValueError(f"bottom {a[0]}")
        if n > 10:
            return 1
        return go(n - 1) + 1

    return go(d[0])


@case(np.arange(4.0), D)
def try_apart(a, d):

    def go(n):
        if n == 0:
            return 0.0
        try:
            v = a[n]
        except IndexError:
            v = -1.0
        return v + go(n - 1)

    return go(d[0] + 3)


@case(np.arange(4.0), D)
def twin_local(a, d):
    b = a * 2

    def go(n):
        if n == 0:
            a[0] += 1
            return 0.0
        c = a if n % 2 else b
        c[1] += 1
        r = go(n - 1)
        c[2] += c[0]
        return r + c[0] + a[1]

    return (go(d[0]), b)


@case(rng.random(8), D)
def minimax(a, d):

    def go(i, maxing, al, be):
        if i >= 7 + d[1]:
            return a[i - 8]
        best = -np.inf if maxing else np.inf
        for c in (2 * i, 2 * i + 1):
            v = go(c, not maxing, al, be)
            if maxing:
                best = max(best, v)
                al = max(al, v)
            else:
                best = min(best, v)
                be = min(be, v)
            if be <= al:
                break
        return best

    return go(1, True, -np.inf, np.inf)


@case(np.arange(4.0), D)
def aliased_results(a, d):

    def go(x, n):
        if n == 0:
            return (x, x)
        y = x + 1
        p, q = go(y, n - 1)
        p[0] += 1
        return (q * 1, y)

    return go(a, d[0])


class Node:
    def __init__(self, k):
        self.k = k
        self.left = None
        self.right = None


def height(n):
    return 0 if n is None else 1 + max(height(n.left), height(n.right))


def grown(d):
    n = Node(d)
    if d > 0:
        n.left = grown(d - 1)
        n.right = grown(d - 2)
    return n


@case(np.array([5, 3, 6]))
def passing_trees(x):
    return [height(grown(int(d))) for d in x]


@case(np.array([4]))
def backtrack_copy(n):
    out = []
    path = []

    def go(i):
        if i == n[0]:
            out.append(path[:])
            return
        go(i + 1)
        path.append(i)
        go(i + 1)
        path.pop()

    go(0)
    return out


@case(np.array([3]))
def brackets(n):
    out = []

    def go(s, o, c):
        if c == n[0]:
            out.append(s)
            return
        if o < n[0]:
            go(s + "(", o + 1, c)
        if c < o:
            go(s + ")", o, c + 1)

    go("", 0, 0)
    return out


@case(np.arange(4.0), D)
def objects_of_waiting_calls(a, d):
    def go(outer, n):
        if n == 0:
            return 0
        own = Node(n)
        outer.k += n
        return go(own, n - 1) + own.k + outer.k

    return go(Node(0), int(d[0]))


@refused
def view_copy_mix(a, d):

    def go(x, n):
        if n == 0:
            return
        x[0] += n
        go(x[1:], n - 1)
        t = x * 2
        go(t, n - 1)
        x[-1] += t[0]

    go(a, d[0])


@refused
def state_write(a, d):
    cur = a

    def go(n):
        nonlocal cur
        if n == 0:
            cur[0] += 1
            return 0.0
        old = cur
        r = go(n - 1)
        cur = cur * 2
        return old[0] + r

    return (go(d[0]), cur)


@refused
def state_swap(a, d):
    cur = a.copy()
    other = a * 3

    def go(n):
        nonlocal cur, other
        if n == 0:
            return
        cur = cur + 1
        keep = cur
        other = keep
        go(n - 1)
        other = keep

    go(d[0])
    cur[0] = 100
    return other


@refused
def state_result(a, d):
    cur = a.copy()

    def go(n):
        nonlocal cur
        if n == 0:
            cur = cur + 1
            return cur
        return go(n - 1)

    r = go(d[0])
    r[0] = 100
    return cur


@refused
def stored_then_changed(a, d):
    out = []

    def go(x, n):
        if n == 0:
            out.append(x)
            return
        y = x + 1
        go(y, n - 1)
        y[0] = 50

    go(a, d[0])
    return out


@refused
def try_inside(a, d):

    def go(n):
        if n == 0:
            raise ValueError
        if n == 7:
            return 0
        try:
            return go(n - 1)
        except ValueError:
            return n

    return go(d[0])


@case([(7 * i) % 1009 for i in range(600)])
def given_list_meets_made_ones(xs):
    if len(xs) <= 1:
        return xs
    return [xs[0]] + given_list_meets_made_ones([x for x in xs[1:] if x > xs[0] + 99])
