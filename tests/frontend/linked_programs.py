"""Programs whose lists and objects are held by reference. Each comes with its arguments."""

import bisect
import collections
import dataclasses
import heapq

import numpy as np

import numfuse as nf

_RNG = np.random.default_rng(0)
FLOATS, EDGES = _RNG.random(24), _RNG.integers(0, 20, (30, 2))
PROGRAMS = {}


def given(*args):
    def register(function):
        PROGRAMS[function.__name__] = function, args
        return function

    return register


class Link:
    is_marked = False

    def __init__(self, value):
        self.value, self.next = value, None


class Queue:
    def __init__(self):
        self.head = self.tail = None

    def put(self, value):
        link = Link(value)
        if self.tail:
            self.tail.next = link
        else:
            self.head = link
        self.tail = link


class Group:
    __slots__ = ("parent", "size")

    def __init__(self):
        self.parent, self.size = self, 1

    @property
    def root(self):
        while self.parent is not self:
            self = self.parent
        return self


class Ranked:
    def __init__(self, rank):
        self.rank = rank

    def __lt__(self, other):
        return self.rank < other.rank


class Tree(Ranked):
    def __init__(self, rank, parent=None):
        super().__init__(rank)
        self.children, self.parent = [], parent
        if parent is not None:
            parent.children.append(self)


@dataclasses.dataclass
class Particle:
    x: float
    bounces: int = 0


@given(FLOATS)
def stack(heights):
    top = None
    for height in heights:
        while top is not None and top.value < height:
            top = top.next
            if top:
                top.is_marked = True
        link = Link(height)
        link.next, top = top, link
    return top, top.next, top.is_marked, hasattr(top, "size"), isinstance(top, Link)


@given(FLOATS, Queue())
def queue_of_the_caller(values, queue):
    for value in values:
        queue.put(value)


@given(FLOATS)
def past_the_end(values):
    queue = Queue()
    for value in values:
        queue.put(value)
    link = queue.head
    while link.value < 1:
        link = link.next


@given(np.arange(3000))
def little_survives(values):
    top = None
    for value in values:
        link = Link(value)
        link.next, top = top if value % 7 else None, link
    return top


@given(20, EDGES[:12])
def union_find(count, edges):
    groups = [Group() for _ in range(count)]
    for a, b in edges:
        one, other = groups[a].root, groups[b].root
        if one is not other:
            one.parent = other
            other.size += one.size
    return groups, sum(group.parent == group for group in groups)


@given(FLOATS)
def best_first(ranks):
    nodes = [Tree(0.0)]
    for rank in ranks:
        nodes.append(Tree(float(rank), nodes[int(rank * len(nodes))]))
    frontier, order = [nodes[0]], []
    while frontier:
        order.append(heapq.heappop(frontier))
        for child in order[-1].children:
            heapq.heappush(frontier, child)
    return order


@given(FLOATS)
def changed_once_listed(places):
    particles = [Particle(float(x)) for x in places]
    for particle in particles:
        particle.bounces += particle.x > 0.5
    particles.sort(key=lambda particle: particle.bounces)
    particles.remove(best := max(particles, key=lambda particle: particle.x))
    return particles, best, particles[0] == particles[1]


@given(EDGES)
def grouped(edges):
    members, weighted = collections.defaultdict(list), {}
    for a, b in edges:
        members[int(a)].append(b)
        weighted.setdefault(int(b), []).append((int(a), a / 2))
    return members, weighted, sum(len(members.get(key, [])) for key in range(70))


@given(20, EDGES)
def breadth_first(count, edges):
    neighbours = [[] for _ in range(count)]
    for a, b in edges:
        neighbours[a].append(int(b))
        neighbours[b].append(int(a))
    order = [int(edges[0, 0])]
    for node in order:
        for other in neighbours[node]:
            if other not in order:
                order.append(other)
    return order, neighbours


@given(20, EDGES)
def rearranged(count, edges):
    rows = [[] for _ in range(2 * count)]
    for a, b in edges:
        rows[a // 3].append(int(b))
    for row in rows[:count]:
        for at, value in enumerate(row):
            bisect.insort(rows[count + value // 4], at)
    for row in rows:
        if len(row) > 3:
            row.pop(0)
            row.reverse()
            del row[1]
            row.insert(-1, 5)
    return rows, [sorted(row) for row in rows]


@given(FLOATS)
def runs(values):
    run = collections.deque()
    found = [run]
    for value in values:
        if value > 0.7:
            found.append(run := collections.deque())
        run.append(value)
        if len(run) > 2:
            run.popleft()
    return found, run


@given(np.array([3, 1, 5]))
def a_grid_for_each(sizes):
    total = 0
    for size in sizes:
        paths = [[1] * size for _ in range(size)]
        for row in range(1, size):
            for column in range(1, size):
                paths[row][column] = paths[row - 1][column] + paths[row][column - 1]
        total += paths[-1][-1]
    return total


@given(np.array([3, 30, 3]))
def one_row_many_times(places):
    grid = [[0] * 40] * 70
    for place in places:
        grid[place][place] += 1
    return grid, np.array(grid)


@given(_RNG.random((9, 2)), _RNG.random((3, 2)))
def bucket_from_a_search(points, marks):
    buckets = [[], [], []]
    for position, point in enumerate(points):
        best, gap = 0, np.inf
        for at, mark in enumerate(marks):
            apart = 0.0
            for axis in range(2):
                apart += abs(point[axis] - mark[axis])
            if apart < gap:
                best, gap = at, apart
        buckets[best].append(position)
    return buckets


@given(FLOATS)
def unknown_to_pools(values):
    parts = [Particle(value) for value in values[:3]]
    for part in parts:
        part.x += 1
    return [dataclasses.asdict(part) for part in parts]


@given([1, 2], _RNG.random((9, 4)) - 0.5)
def tokens_added(tokens, table):
    for _ in range(5):
        tokens.append(int(np.tanh(table[tokens] @ table.T).sum(axis=0).argmax()))
    return tokens


@given([0.5], [], FLOATS)
def heap_of_the_caller(heap, ordered, values):
    for value in values:
        heapq.heappush(heap, value)
        if value > 0.6:
            bisect.insort(ordered, heapq.heappop(heap))


@given([[(int(b), b / 2) for a, b in EDGES if a == node] for node in range(20)])
def edges_of_the_caller(edges):
    total = 0.0
    for row in edges:
        for other, weight in row:
            total += weight * len(edges[other])
    return total, edges[int(total) % 20]


@given([[0, 1.5] for _ in range(20)], np.array([3, 4, 50]))
def fails_midway(rows, places):
    for place in places:
        rows[place][0] += 7
        rows[place].append(2)
        rows[0], rows[place] = rows[place], rows[0]


@given([[0] * 20] * 20)
def rows_that_are_one(grid):
    for at in range(len(grid)):
        grid[at][at] += at


@given(FLOATS[:5], FLOATS)
def short_knots(steps, points):
    knots = [0, *np.cumsum(steps)]
    return sum(bisect.bisect(knots, point) for point in points)


def horner(values):
    top = None
    for value in values:
        link = Link(value if top is None else value * top.value + value)
        link.next, top = top, link
    total = 0.0
    while top:
        total, top = total + top.value, top.next
    return total


def transformed(values):
    return nf.grad(horner)(values), nf.vmap(horner)(np.stack([values, values / 2]))


@given(FLOATS)
def stored_twice(values):
    rows = []
    for value in values:
        rows.append(row := [value])
        rows.append(row)
    return rows


@given(_RNG.random((20, 18)))
def turned_over(array):
    grid = array.tolist()
    for at in range(len(grid)):
        grid[at][at // 2] = 0.0
    return [list(column) for column in zip(*grid)]  # noqa: B905


@given([0.5, np.float64(2), 3, True, np.float32(4)], FLOATS)
def numbers_of_many_types(numbers, shares):
    for share in shares:
        numbers.append(numbers[int(share * len(numbers))])


@given(FLOATS)
def until_seen_again(shares):
    links = [Link(share) for share in shares]
    for link in links:
        link.next = links[int(link.value * len(links))]
    seen, link = set(), links[0]
    while link not in seen:
        seen.add(link)
        link = link.next
    return len(seen), link
