"""NumPy programs from a vector of six floats to a number, each hard in its own way."""

import dataclasses
import math

import numpy as np

PROGRAMS = {}
POINT = np.array([0.7, -1.1, 0.4, 1.9, -0.3, 1.2])
INDEXES = np.array([1, 3, 1, 0, 5, 3])


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def writes_its_argument(x):
    x[1:] *= x[:-1]
    x[0] = 2.0
    return np.sum(np.sin(x))


@program
def writes_through_views(x):
    grid = np.outer(x, x)
    corner = grid[1:4, ::2].T
    corner += np.cos(corner[::-1])
    grid.reshape(-1)[::7] = x**3
    return np.sum(grid * grid[::-1])


@program
def fancy_indexes(x):
    slots = np.ones(6)
    slots[INDEXES] = x * x
    np.add.at(slots, INDEXES, np.sin(x))
    slots[INDEXES] += x
    return np.sum(slots**2 * x[np.argsort(x)])


@program
def masks(x):
    y = x.copy()
    y[y < 0] *= -0.5
    y[x > 1] = np.log(x[x > 1])
    kept = y[y > 0.3]
    return kept.mean() * np.prod(kept) + np.sum(np.cumsum(kept) ** 2)


@program
def growing_slices(x):
    y = np.zeros(6)
    for i in range(6):
        y[i] = np.tanh(x[i] - y[:i] @ x[6 - i :])
    return y @ y


@program
def complex_numbers(x):
    z = x[:3] + 1j * x[3:]
    for _ in range(2):
        z = z * z.conj() / (2 + z) + np.exp(1j * z.real)
    return np.sum(np.abs(z) + np.angle(z) * z.imag)


@program
def branches(x):
    total = 0
    for value in x:
        if value > 1:
            total += math.sqrt(value - 1)
        elif value < -1:
            continue
        else:
            total = total * value + value**2
    return total


@program
def converges(x):
    root = np.ones(6)
    while np.abs(root**3 + root - x).max() > 1e-14:
        root -= (root**3 + root - x) / (3 * root**2 + 1)
    return np.sum(np.sin(root))


@program
def returns_early(x):
    if x[0] > 50:
        return 0.0
    running = 0.0
    for i in range(len(x)):
        running += x[i] ** 2
        if running > 3:
            return np.log(running) * x[i - 1]
    return 1


@program
def nested_loops(x):
    a = np.outer(x[:3], x[:3]) + np.diag(2 + x[3:] ** 2)
    for j in range(3):
        for k in range(j):
            for i in range(j, 3):
                a[i, j] -= a[i, k] * a[j, k]
        a[j:, j] /= np.sqrt(a[j, j])
    return np.sum(np.log(np.diag(a))) + a[2, 0] * a[2, 1]


@program
def inner_while(x):
    total = 0.0
    for i in range(6):
        value, steps = x[i] ** 2 + 1, 0
        while True:
            value, steps = value * 0.6 + 0.01 * total, steps + 1
            if value < 0.9:
                break
        total += value * steps
    return total


@program
def swaps_buffers(x):
    old, new = x.copy(), np.zeros(6)
    for _ in range(3):
        new[1:-1] = old[1:-1] + 0.2 * (old[2:] * old[:-2] - old[1:-1])
        old, new = new, old
    return np.sum(old**2) + new[2]


@program
def dynamic_programme(x):
    cost = np.full((4, 4), np.inf)
    cost[0, 0] = 0
    for i in range(1, 4):
        for j in range(1, 4):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = (x[i - 1] - x[2 + j]) ** 2 + best
    return cost[3, 3]


@program
def collects_a_list(x):
    history, state = [], x[:2]
    for i in range(4):
        state = np.tanh(state[::-1] * x[2 + i])
        history.append(state)
    return np.sum(np.stack(history) ** 2)


@dataclasses.dataclass
class Body:
    position: np.ndarray
    velocity: np.ndarray

    def step(self, dt):
        self.velocity -= dt * self.position / np.linalg.norm(self.position) ** 3
        self.position = self.position + dt * self.velocity


@program
def updates_an_object(x):
    body = Body(x[:3], x[3:].copy())
    for _ in range(3):
        body.step(0.1)
    return float(body.position @ body.velocity)


@program
def hides_singularities(x):
    safe = np.where(x > 0, x * np.log(x) + np.sqrt(x), x**0) + np.maximum(x, 0) ** 1.5
    return np.sum(safe) + np.prod(np.append(x, 0.0)) + np.linalg.norm(x - x) ** 2
