"""Ordinary programs that need more than arrays of numbers: see `idioms.py`.

Each function under `inputs` makes its program's arguments, and `n` scales the work.
"""

import heapq
import random
from collections.abc import Callable

import numpy as np

PROGRAMS: dict[str, tuple[Callable, Callable[[int, np.random.Generator], tuple]]] = {}


def inputs(program):
    def register(make):
        PROGRAMS[program.__name__] = program, make

    return register


def _words(count, rng):
    vocabulary = ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 9))) for _ in range(500)]
    return [vocabulary[k % 500] for k in rng.zipf(1.3, count)]


def bounce(particles, dt, steps):
    """Records: particles between two walls."""
    for _ in range(steps):
        for i in range(len(particles)):
            p = particles[i]
            p["v"] += dt * p["force"] / p["mass"]
            p["x"] += dt * p["v"]
            if abs(p["x"]) > 1.0:
                p["v"] = -p["v"]
                p["hits"] += 1
    return particles["hits"].sum()


@inputs(bounce)
def _(n, rng):
    names = ["x", "v", "force", "mass"]
    particles = np.zeros(20 * n, [*((name, "f8") for name in names), ("hits", "i8")])
    for name in names:
        particles[name] = rng.uniform(0.2, 1, 20 * n)
    return particles, 0.05, 10


def turnover(trades, symbols):
    """Records: whole fields as arrays."""
    value = trades["price"] * trades["size"]
    large = trades["size"] > 500
    return np.bincount(trades["symbol"][large], value[large], symbols)


@inputs(turnover)
def _(n, rng):
    trades = np.zeros(200 * n, [("symbol", "i4"), ("price", "f8"), ("size", "i4")])
    trades["symbol"], trades["size"] = rng.integers(0, [[50], [1000]], (2, 200 * n))
    trades["price"] = rng.uniform(10, 20, 200 * n)
    return trades, 50


def visits(stamps, pause):
    """Dates: the visit of each click, and the longest visit."""
    labels = np.zeros(len(stamps), np.int64)
    start, longest = stamps[0], stamps[0] - stamps[0]
    for i in range(1, len(stamps)):
        labels[i] = labels[i - 1]
        if stamps[i] - stamps[i - 1] > pause:
            labels[i] += 1
            start = stamps[i]
        elif stamps[i] - start > longest:
            longest = stamps[i] - start
    return labels, longest


@inputs(visits)
def _(n, rng):
    gaps = rng.exponential(600, 200 * n).astype("m8[s]")
    return np.datetime64("2024-01-01T00:00:00") + np.cumsum(gaps), np.timedelta64(30, "m")


def commonest_pair(tokens):
    """Dicts: a step of byte-pair encoding."""
    counts = {}
    for i in range(len(tokens) - 1):
        pair = (tokens[i], tokens[i + 1])
        if pair in counts:
            counts[pair] += 1
        else:
            counts[pair] = 1
    best, most = (tokens[0], tokens[1]), 0
    for pair, count in counts.items():
        if count > most:
            best, most = pair, count
    return best, most


@inputs(commonest_pair)
def _(n, rng):
    return (rng.zipf(1.5, 200 * n) % 256,)


def basket_total(prices, items):
    """Dicts: one that is passed in."""
    total = 0.0
    for item in items:
        if item in prices:
            total += prices[item]
    return total


@inputs(basket_total)
def _(n, rng):
    prices = {3 * k: float(price) for k, price in enumerate(rng.uniform(1, 9, 10 * n))}
    return prices, rng.integers(0, 30 * n, 200 * n)


def cells_visited(moves):
    """Sets: the distinct cells of a walk."""
    x = y = 0
    seen = {(x, y)}
    for move in moves:
        if move < 2:
            x += 2 * int(move) - 1
        else:
            y += 2 * int(move) - 5
        seen.add((x, y))
    return len(seen)


@inputs(cells_visited)
def _(n, rng):
    return (rng.integers(0, 4, 200 * n),)


def hops(edges, count):
    """Lists of lists: breadth-first search."""
    neighbours = [[0][:0] for _ in range(count)]
    for k in range(len(edges)):
        neighbours[edges[k, 0]].append(int(edges[k, 1]))
        neighbours[edges[k, 1]].append(int(edges[k, 0]))
    distance = np.full(count, -1)
    distance[0] = 0
    queue, head = [0], 0
    while head < len(queue):
        node = queue[head]
        head += 1
        for other in neighbours[node]:
            if distance[other] < 0:
                distance[other] = distance[node] + 1
                queue.append(other)
    return distance


@inputs(hops)
def _(n, rng):
    return rng.integers(0, 40 * n, (160 * n, 2)), 40 * n


def shortest_paths(targets, lengths):
    """`heapq`: Dijkstra's algorithm."""
    distance = np.full(len(targets), np.inf)
    distance[0] = 0.0
    heap = [(0.0, 0)]
    while heap:
        reached, node = heapq.heappop(heap)
        if reached > distance[node]:
            continue
        for k in range(targets.shape[1]):
            other, through = int(targets[node, k]), reached + float(lengths[node, k])
            if through < distance[other]:
                distance[other] = through
                heapq.heappush(heap, (through, other))
    return distance


@inputs(shortest_paths)
def _(n, rng):
    return rng.integers(0, 40 * n, (40 * n, 5)), rng.uniform(1, 9, (40 * n, 5))


class Node:
    def __init__(self, key):
        self.key, self.left, self.right = key, None, None


def tree_height(keys):
    """Linked objects: a binary search tree."""
    root, height = Node(keys[0]), 1
    for key in keys[1:]:
        node, depth = root, 2
        while True:
            if key < node.key:
                if node.left is None:
                    node.left = Node(key)
                    break
                node = node.left
            else:
                if node.right is None:
                    node.right = Node(key)
                    break
                node = node.right
            depth += 1
        height = max(height, depth)
    return height


@inputs(tree_height)
def _(n, rng):
    return (rng.random(50 * n),)


def edit_distance(a, b):
    """Text: indexing and comparing."""
    row = np.arange(len(b) + 1)
    for i in range(len(a)):
        corner, row[0] = row[0], i + 1
        for j in range(len(b)):
            changed = corner + (a[i] != b[j])
            corner = row[j + 1]
            row[j + 1] = min(changed, corner + 1, row[j] + 1)
    return row[-1]


@inputs(edit_distance)
def _(n, rng):
    return tuple("".join(rng.choice(list("ACGT"), int(15 * n**0.5))) for _ in range(2))


def distinct_kmers(genome, k):
    """Text: slicing and hashing."""
    counts = {}
    for i in range(len(genome) - k + 1):
        kmer = genome[i : i + k]
        if kmer in counts:
            counts[kmer] += 1
        else:
            counts[kmer] = 1
    return len(counts)


@inputs(distinct_kmers)
def _(n, rng):
    return "".join(rng.choice(list("ACGT"), 200 * n)), 6


def sentiment(words, scores):
    """Text: a list of words, and a dict of some."""
    total = 0
    for word in words:
        if word in scores:
            total += scores[word]
    return total


@inputs(sentiment)
def _(n, rng):
    return _words(200 * n, rng), {word: len(word) - 5 for word in _words(100, rng)}


def _quicksort(a, low, high):
    if low >= high:
        return
    pivot, i, j = a[(low + high) // 2], low, high
    while i <= j:
        while a[i] < pivot:
            i += 1
        while a[j] > pivot:
            j -= 1
        if i <= j:
            a[i], a[j] = a[j], a[i]
            i, j = i + 1, j - 1
    _quicksort(a, low, j)
    _quicksort(a, i, high)


def quicksort(values):
    """Recursion: with writes to an array."""
    a = values.copy()
    _quicksort(a, 0, len(a) - 1)
    return a


@inputs(quicksort)
def _(n, rng):
    return (rng.random(50 * n),)


def _placements(size, row, columns, rising, falling):
    if row == size:
        return 1
    found = 0
    for column in range(size):
        bit = 1 << column
        if not (columns | rising | falling) & bit:
            found += _placements(
                size, row + 1, columns | bit, (rising | bit) << 1, (falling | bit) >> 1
            )
    return found


def queens(size):
    """Recursion: backtracking."""
    return _placements(size, 0, 0, 0, 0)


@inputs(queens)
def _(n, rng):
    return (5 + int(np.log(n) / 1.5),)


def epidemic(rng, people):
    """Random streams: Gillespie's algorithm on a `Generator`."""
    well, ill, time = people - 10, 10, 0.0
    while ill > 0:
        infections, recoveries = 2.5 * well * ill / people, 1.0 * ill
        time += rng.exponential(1 / (infections + recoveries))
        if rng.random() * (infections + recoveries) < infections:
            well, ill = well - 1, ill + 1
        else:
            ill -= 1
    return well, time


@inputs(epidemic)
def _(n, rng):
    return rng, 100 * n


def metropolis(steps):
    """Random streams: NumPy's global functions."""
    x, chain = 0.0, np.empty(steps)
    for i in range(steps):
        proposal = x + np.random.normal(0.0, 1.0)
        if np.random.rand() < np.exp((x * x - proposal * proposal) / 2):
            x = proposal
        chain[i] = x
    return chain


@inputs(metropolis)
def _(n, rng):
    return (100 * n,)


def darts(throws):
    """Random streams: the `random` module."""
    inside = 0
    for _ in range(throws):
        x, y = random.random(), random.uniform(-1.0, 1.0)
        inside += x * x + y * y < 1
    return 4 * inside / throws


@inputs(darts)
def _(n, rng):
    return (200 * n,)


def fnv_buckets(rows, buckets):
    """Wide integers: the FNV-1a hash of each row."""
    counts = np.zeros(buckets, np.int64)
    for row in rows:
        h = 0xCBF29CE484222325
        for byte in row:
            h = ((h ^ int(byte)) * 0x100000001B3) & 0xFFFFFFFFFFFFFFFF
        counts[(h >> 20) & (buckets - 1)] += 1
    return counts


@inputs(fnv_buckets)
def _(n, rng):
    return rng.integers(0, 256, (20 * n, 16), np.uint8), 64


def congruential(state, count):
    """Wide integers: the generator of `drand48`."""
    out = np.empty(count)
    for i in range(count):
        state = (state * 0x5DEECE66D + 11) % 2**48
        out[i] = state / 2**48
    return out


@inputs(congruential)
def _(n, rng):
    return 20240101, 200 * n


def first_alarm(readings, limit):
    """Early exits: the first reading past a limit, a tenth of the way in."""
    if not np.any(readings > limit):
        return -1
    return np.argmax(readings > limit)


@inputs(first_alarm)
def _(n, rng):
    readings = rng.random(2000 * n)
    readings[200 * n] = 2.0
    return readings, 1.5
