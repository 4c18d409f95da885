"""Plain NumPy programs, each beside the same job rewritten by hand for Numba.

A port may change the loops and the memory, and has threads and fast math. Each function under
`pair` makes the inputs: `n` is 1, 30 or 500 and scales the work, and `real` is their float type.
"""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba import prange
from numpy.lib.stride_tricks import sliding_window_view

tuned = numba.njit(parallel=True, fastmath=True, error_model="numpy", cache=True)
_PARTS = 8  # Of a sum that each thread keeps to itself.
_rng = np.random.default_rng(0)


class Pair(NamedTuple):
    plain: Callable
    port: Callable
    inputs: Callable[[int, type], tuple]


PAIRS: dict[str, Pair] = {}


def pair(plain, port):
    def register(inputs):
        PAIRS[plain.__name__] = Pair(plain, port, inputs)

    return register


def uniform(real, low, high, *shape):
    return _rng.uniform(low, high, shape).astype(real)


def runoff(rain, capacity, recession):
    """Hydrology: a bucket model of many catchments."""
    soil, river = capacity / 2, np.zeros_like(capacity)
    flow = np.empty_like(rain)
    for day in range(len(rain)):
        soil = soil + rain[day] - 0.02 * soil
        spill = np.maximum(soil - capacity, 0)
        soil -= spill
        river = recession * river + (1 - recession) * spill
        flow[day] = river
    return flow


@tuned
def runoff_port(rain, capacity, recession):
    real, flow = rain.dtype.type, np.empty_like(rain)
    for block in prange((len(capacity) + 255) // 256):
        part = slice(block * 256, block * 256 + 256)
        full, keep = capacity[part], recession[part]
        soil, river = np.empty_like(full), np.empty_like(full)
        for c in range(len(full)):
            soil[c], river[c] = full[c] / 2, 0
        for day in range(len(rain)):
            wet, out = rain[day, part], flow[day, part]
            for c in range(len(full)):
                level = soil[c] + wet[c] - real(0.02) * soil[c]
                spill = max(level - full[c], real(0))
                soil[c] = level - spill
                out[c] = river[c] = keep[c] * river[c] + (real(1) - keep[c]) * spill
    return flow


@pair(runoff, runoff_port)
def _(n, real):
    capacity, recession = uniform(real, 50, 150, 40 * n), uniform(real, 0.5, 0.95, 40 * n)
    return uniform(real, 0, 8, 365, 40 * n), capacity, recession


def american_puts(strikes, spots, up):
    """Finance: a binomial tree for each option."""
    prices = np.empty_like(strikes)
    for k in range(len(strikes)):
        spot = spots.copy()
        value = np.maximum(strikes[k] - spot, 0)
        for _ in range(len(spots) - 1):
            spot = spot[:-1] * up
            value = np.maximum(0.4995 * (value[1:] + value[:-1]), strikes[k] - spot)
        prices[k] = value[0]
    return prices


@tuned
def american_puts_port(strikes, spots, up):
    real, prices = strikes.dtype.type, np.empty_like(strikes)
    for k in prange(len(strikes)):
        spot, value, strike = spots.copy(), np.empty_like(spots), strikes[k]
        for i in range(len(spot)):
            value[i] = max(strike - spot[i], real(0))
        for last in range(len(spots) - 1, 0, -1):
            for i in range(last):
                spot[i] *= real(up)
                value[i] = max(real(0.4995) * (value[i + 1] + value[i]), strike - spot[i])
        prices[k] = value[0]
    return prices


@pair(american_puts, american_puts_port)
def _(n, real):
    spots = 100 * 1.02 ** np.arange(-200, 201, 2)
    return uniform(real, 80, 120, 4 * n), spots.astype(real), 1.02


def motif_scores(reads, weights):
    """Genomics: the best match of a position weight matrix in each read."""
    windows = sliding_window_view(reads, len(weights), axis=1)
    return weights[np.arange(len(weights)), windows].sum(axis=2).max(axis=1)


@tuned
def motif_scores_port(reads, weights):
    best = np.empty(len(reads), weights.dtype)
    for r in prange(len(reads)):
        top = weights.dtype.type(-1e30)
        for start in range(reads.shape[1] - len(weights) + 1):
            window, score = reads[r, start:], weights.dtype.type(0)
            for k in range(len(weights)):
                score += weights[k, np.uint8(window[k])]
            top = max(top, score)
        best[r] = top
    return best


@pair(motif_scores, motif_scores_port)
def _(n, real):
    return _rng.integers(0, 4, (20 * n, 150), np.int8), uniform(real, -2, 1, 12, 4)


def despeckle(image):
    """Microscopy: the median of each 3 by 3 window."""
    return np.median(sliding_window_view(image, (3, 3)), axis=(2, 3))


@numba.njit(inline="always")
def _ordered(a, b, c):
    low, high = min(a, b), max(a, b)
    return min(low, c), max(low, min(high, c)), max(high, c)


@tuned
def despeckle_port(image):
    out = np.empty((image.shape[0] - 2, image.shape[1] - 2), image.dtype)
    for i in prange(len(out)):
        above, row, below, to = image[i], image[i + 1], image[i + 2], out[i]
        for j in range(len(to)):
            a = _ordered(above[j], row[j], below[j])
            b = _ordered(above[j + 1], row[j + 1], below[j + 1])
            c = _ordered(above[j + 2], row[j + 2], below[j + 2])
            low, high = max(a[0], b[0], c[0]), min(a[2], b[2], c[2])
            to[j] = _ordered(low, _ordered(a[1], b[1], c[1])[1], high)[1]
    return out


@pair(despeckle, despeckle_port)
def _(n, real):
    side = int(64 * n**0.5)
    return (uniform(real, 0, 1, side, side),)


def migrate(traces, receivers, x, z):
    """Seismology: each point of an image sums the traces at its travel times."""
    image = np.zeros((len(z), len(x)), traces.dtype)
    for trace, position in zip(traces, receivers, strict=True):
        time = np.sqrt((x - position) ** 2 + z[:, None] ** 2)
        sample = time.astype(np.int32)
        fraction = time - np.floor(time)
        image += (1 - fraction) * trace[sample] + fraction * trace[sample + 1]
    return image


@tuned
def migrate_port(traces, receivers, x, z):
    image, one = np.zeros((len(z), len(x)), traces.dtype), traces.dtype.type(1)
    for i in prange(len(z)):
        row, depth, times = image[i], z[i] * z[i], np.empty_like(x)
        for r in range(len(traces)):
            trace, position = traces[r], receivers[r]
            for j in range(len(x)):
                times[j] = np.sqrt((x[j] - position) ** 2 + depth)
            for j in range(len(x)):
                sample, fraction = np.uint32(times[j]), times[j] - np.floor(times[j])
                row[j] += (one - fraction) * trace[sample] + fraction * trace[sample + np.uint32(1)]
    return image


@pair(migrate, migrate_port)
def _(n, real):
    axis = np.linspace(0, 700, int(24 * n**0.5), dtype=real)
    return uniform(real, -1, 1, 48, 1000), uniform(real, 0, 700, 48), axis, axis.copy()


def variogram(values, sites):
    """Geostatistics: the mean squared difference of pairs, by their distance."""
    lag = np.sqrt(((sites[:, None] - sites) ** 2).sum(axis=2)).astype(np.int64).ravel()
    squares = ((values[:, None] - values) ** 2).ravel()
    return np.bincount(lag, squares, 30)[:20] / np.bincount(lag, minlength=30)[:20]


@tuned
def variogram_port(values, sites):
    x, y = sites[:, 0].copy(), sites[:, 1].copy()
    sums = np.zeros((_PARTS, 32, 2))
    for part in prange(_PARTS):
        own, lags = sums[part], np.empty(len(x), np.uint32)
        for i in range(part, len(x), _PARTS):
            for j in range(i):
                lags[j] = np.uint32(np.sqrt((x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2))
            for j in range(i):
                own[lags[j], 0] += (values[i] - values[j]) ** 2
                own[lags[j], 1] += 1
            own[0, 1] += 0.5
    total = sums.sum(axis=0)
    return total[:20, 0] / total[:20, 1]


@pair(variogram, variogram_port)
def _(n, real):
    count = int(130 * n**0.5)
    return uniform(real, 0, 1, count), uniform(real, 0, 20, count, 2)


def heat_flux(temperature, nodes, cells):
    """Finite elements: the residual of the heat equation on tetrahedra."""
    edges = nodes[cells[:, 1:]] - nodes[cells[:, :1]]
    inverse = np.linalg.inv(edges)
    rise = temperature[cells[:, 1:]] - temperature[cells[:, :1]]
    slope = np.einsum("eij,ej->ei", inverse, rise)
    flux = np.einsum("eij,ei->ej", inverse, slope) * np.abs(np.linalg.det(edges))[:, None] / 6
    residual = np.zeros_like(temperature)
    np.add.at(residual, cells[:, 1:], flux)
    np.add.at(residual, cells[:, 0], -flux.sum(axis=1))
    return residual


@numba.njit(inline="always")
def _edge(nodes, to, start):
    return (
        nodes[to, 0] - nodes[start, 0],
        nodes[to, 1] - nodes[start, 1],
        nodes[to, 2] - nodes[start, 2],
    )


@numba.njit(inline="always")
def _cross(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@numba.njit(inline="always")
def _dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@tuned
def heat_flux_port(temperature, nodes, cells):
    sums, t = np.zeros((2, len(nodes)), nodes.dtype), temperature
    for part in prange(2):
        own = sums[part]
        for e in range(part * len(cells) // 2, (part + 1) * len(cells) // 2):
            o, p, q, r = cells[e, 0], cells[e, 1], cells[e, 2], cells[e, 3]
            a, b, c = _edge(nodes, p, o), _edge(nodes, q, o), _edge(nodes, r, o)
            u, v, w = _cross(b, c), _cross(c, a), _cross(a, b)
            scale = t.dtype.type(1 / 6) / abs(_dot(a, u))
            rise = scale * (t[p] - t[o]), scale * (t[q] - t[o]), scale * (t[r] - t[o])
            slope = (
                _dot(rise, (u[0], v[0], w[0])),
                _dot(rise, (u[1], v[1], w[1])),
                _dot(rise, (u[2], v[2], w[2])),
            )
            f, g, h = _dot(u, slope), _dot(v, slope), _dot(w, slope)
            own[p] += f
            own[q] += g
            own[r] += h
            own[o] -= f + g + h
    return sums[0] + sums[1]


@pair(heat_flux, heat_flux_port)
def _(n, real):
    count = 120 * n
    turn = 2.3 * np.arange(count + 3)  # Each four points in a row of a helix make a tetrahedron.
    nodes = np.stack([np.cos(turn), np.sin(turn), 0.15 * turn], axis=1).astype(real)
    cells = np.tile(np.arange(count)[:, None] + np.arange(4), (5, 1))
    return uniform(real, 0, 1, count + 3), nodes, cells


def viterbi(emissions, transitions):
    """Speech: the score of the best path through a hidden Markov model, for each utterance."""
    scores = np.empty(len(emissions), emissions.dtype)
    for u, frames in enumerate(emissions):
        best = frames[0]
        for frame in frames[1:]:
            best = (best[:, None] + transitions).max(axis=0) + frame
        scores[u] = best.max()
    return scores


@tuned
def viterbi_port(emissions, transitions):
    scores, states = np.empty(len(emissions), emissions.dtype), len(transitions)
    for u in prange(len(emissions)):
        best, new = emissions[u, 0].copy(), emissions[u, 0].copy()
        for t in range(1, emissions.shape[1]):
            for j in range(states):
                new[j] = best[0] + transitions[0, j]
            for i in range(1, states):
                before = best[i]
                for j in range(states):
                    new[j] = max(new[j], before + transitions[i, j])
            for j in range(states):
                best[j] = new[j] + emissions[u, t, j]
        scores[u] = best.max()
    return scores


@pair(viterbi, viterbi_port)
def _(n, real):
    return uniform(real, -5, 0, 4 * n, 100, 12), uniform(real, -5, 0, 12, 12)


def _laplacian(a):
    return np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1) - 4 * a


def gray_scott(u, v, steps):
    """Chemistry: two species that react and diffuse on a torus."""
    for _ in range(steps):
        reaction = u * v * v
        u, v = (
            u + 0.16 * _laplacian(u) - reaction + 0.035 * (1 - u),
            v + 0.08 * _laplacian(v) + reaction - 0.1 * v,
        )
    return u, v


@numba.njit(inline="always")
def _react(u, v, new_u, new_v, i, up, down, j, left, right):
    real, a, b = u.dtype.type, u[i, j], v[i, j]
    around_u = u[up, j] + u[down, j] + u[i, left] + u[i, right] - real(4) * a
    around_v = v[up, j] + v[down, j] + v[i, left] + v[i, right] - real(4) * b
    new_u[i, j] = a + real(0.16) * around_u - a * b * b + real(0.035) * (real(1) - a)
    new_v[i, j] = b + real(0.08) * around_v + a * b * b - real(0.1) * b


@tuned
def _gray_scott_step(u, v, new_u, new_v):
    n, m = u.shape
    for row in prange(n):
        i = np.int64(row)
        up, down = (i - 1) % n, (i + 1) % n
        _react(u, v, new_u, new_v, i, up, down, 0, m - 1, 1)
        for j in range(m - 2):
            _react(u, v, new_u, new_v, i, up, down, j + 1, j, j + 2)
        _react(u, v, new_u, new_v, i, up, down, m - 1, m - 2, 0)


@numba.njit(cache=True)
def gray_scott_port(u, v, steps):
    u, v, new_u, new_v = u.copy(), v.copy(), np.empty_like(u), np.empty_like(v)
    for _ in range(steps):
        _gray_scott_step(u, v, new_u, new_v)
        u, v, new_u, new_v = new_u, new_v, u, v
    return u, v


@pair(gray_scott, gray_scott_port)
def _(n, real):
    side = int(48 * n**0.5)
    return uniform(real, 0.4, 1, side, side), uniform(real, 0, 0.3, side, side), 20


def periodogram(flux, times, frequencies):
    """Astronomy: the power of an unevenly sampled light curve."""
    phase = frequencies[:, None] * times
    cos, sin = np.cos(phase), np.sin(phase)
    return (cos @ flux) ** 2 / (cos**2).sum(axis=1) + (sin @ flux) ** 2 / (sin**2).sum(axis=1)


@tuned
def periodogram_port(flux, times, frequencies):
    power = np.empty_like(frequencies)
    for f in prange(len(frequencies)):
        c = s = cc = ss = flux.dtype.type(0)
        for k in range(len(times)):
            cos, sin = np.cos(frequencies[f] * times[k]), np.sin(frequencies[f] * times[k])
            c, s, cc, ss = c + cos * flux[k], s + sin * flux[k], cc + cos * cos, ss + sin * sin
        power[f] = c * c / cc + s * s / ss
    return power


@pair(periodogram, periodogram_port)
def _(n, real):
    return uniform(real, -1, 1, 300), uniform(real, 0, 50, 300), uniform(real, 0.1, 9, 30 * n)


def ray_depths(rays, centres, radii):
    """Graphics: how far each ray from the origin goes before it meets a sphere."""
    along = rays @ centres.T
    gap = along**2 - (centres**2).sum(axis=1) + radii**2
    depth = np.where(gap > 0, along - np.sqrt(np.maximum(gap, 0)), 1000)
    return np.where(depth > 0, depth, 1000).min(axis=1)


@tuned
def ray_depths_port(rays, centres, radii):
    real, out = rays.dtype.type, np.empty(len(rays), rays.dtype)
    for block in prange((len(rays) + 255) // 256):
        x, y, z = rays[block * 256 : block * 256 + 256].T.copy()
        best = out[block * 256 : block * 256 + 256]
        for r in range(len(best)):
            best[r] = 1000
        for s in range(len(radii)):
            a, b, c = centres[s, 0], centres[s, 1], centres[s, 2]
            offset = radii[s] * radii[s] - a * a - b * b - c * c
            for r in range(len(best)):
                along = x[r] * a + y[r] * b + z[r] * c
                gap = along * along + offset
                depth = along - np.sqrt(max(gap, real(0)))
                best[r] = min(best[r], depth if (gap > 0) & (depth > 0) else real(1000))
    return out


@pair(ray_depths, ray_depths_port)
def _(n, real):
    rays = uniform(real, -1, 1, 1000 * n, 3)
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    return rays, uniform(real, -9, 9, 40, 3), uniform(real, 0.5, 2, 40)


def recommend(users, items):
    """Retail: the scores of each user's ten best items."""
    scores = users @ items.T
    best = np.argsort(-scores, axis=1)[:, :10]
    return np.take_along_axis(scores, best, axis=1)


@tuned
def recommend_port(users, items):
    out, columns = np.empty((len(users), 10), users.dtype), items.T.copy()
    for u in prange(len(users)):
        scores, best = np.empty(len(items), users.dtype), out[u]
        for i in range(len(items)):
            scores[i] = 0
        for k in range(len(columns)):
            taste, column = users[u, k], columns[k]
            for i in range(len(items)):
                scores[i] += taste * column[i]
        for at in range(10):
            best[at] = -1e30
        for score in scores:
            if score > best[9]:
                at = 9
                while at and best[at - 1] < score:
                    best[at] = best[at - 1]
                    at -= 1
                best[at] = score
    return out


@pair(recommend, recommend_port)
def _(n, real):
    return uniform(real, -1, 1, 8 * n, 16), uniform(real, -1, 1, 3000, 16)


def firing_rates(current, steps):
    """Neuroscience: leaky integrate-and-fire neurons, which adapt."""
    voltage, fatigue = np.zeros_like(current), np.zeros_like(current)
    spikes = np.zeros_like(current)
    for _ in range(steps):
        voltage += 0.05 * (current - voltage - fatigue)
        fatigue *= 0.99
        fired = voltage > 1
        voltage[fired] = 0
        fatigue[fired] += 0.1
        spikes += fired
    return spikes / steps


@tuned
def firing_rates_port(current, steps):
    real, rates = current.dtype.type, np.empty_like(current)
    for block in prange((len(current) + 127) // 128):
        drive = current[block * 128 : block * 128 + 128]
        state = np.zeros((3, len(drive)), current.dtype)
        voltage, fatigue, spikes = state[0], state[1], state[2]
        for _ in range(steps):
            for c in range(len(drive)):
                level = voltage[c] + real(0.05) * (drive[c] - voltage[c] - fatigue[c])
                fired = real(level > 1)
                voltage[c] = level * (real(1) - fired)
                fatigue[c] = fatigue[c] * real(0.99) + real(0.1) * fired
                spikes[c] += fired
        for c in range(len(drive)):
            rates[block * 128 + c] = spikes[c] / steps
    return rates


@pair(firing_rates, firing_rates_port)
def _(n, real):
    return uniform(real, 0.5, 3, 200 * n), 500


def inside(points, corners):
    """Mapping: which points lie in a polygon, by counting the edges that a ray crosses."""
    x, y = points[:, 0], points[:, 1]
    crossings = np.zeros(len(points), np.int64)
    for k in range(len(corners)):
        (x1, y1), (x2, y2) = corners[k - 1], corners[k]
        crossings += ((y1 > y) != (y2 > y)) & (x < (x2 - x1) / (y2 - y1) * (y - y1) + x1)
    return crossings % 2


@tuned
def inside_port(points, corners):
    out = np.empty(len(points), np.int64)
    for block in prange((len(points) + 511) // 512):
        x, y = points[block * 512 : block * 512 + 512].T.copy()
        crossings = np.zeros(len(x), np.int32)
        for k in range(len(corners)):
            x1, y1, x2, y2 = corners[k - 1, 0], corners[k - 1, 1], corners[k, 0], corners[k, 1]
            slope = (x2 - x1) / (y2 - y1)
            for p in range(len(x)):
                crossings[p] += ((y1 > y[p]) != (y2 > y[p])) & (x[p] < slope * (y[p] - y1) + x1)
        for p in range(len(x)):
            out[block * 512 + p] = crossings[p] & 1
    return out


@pair(inside, inside_port)
def _(n, real):
    turn = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    corners = np.stack([np.cos(turn), np.sin(turn)], axis=1) * _rng.uniform(0.4, 1, (200, 1))
    return uniform(real, -1, 1, 400 * n, 2), corners.astype(real)


def mixture_step(x, means, widths, shares):
    """Statistics: one step of expectation-maximisation for a mixture of Gaussians."""
    weight = shares / widths * np.exp(-0.5 * ((x[:, None] - means) / widths) ** 2)
    weight /= weight.sum(axis=1, keepdims=True)
    total = weight.sum(axis=0)
    means = (weight * x[:, None]).sum(axis=0) / total
    return means, (weight * x[:, None] ** 2).sum(axis=0) / total - means**2, total / len(x)


@tuned
def mixture_step_port(x, means, widths, shares):
    real, sums = x.dtype.type, np.zeros((_PARTS, 3, len(means)))
    for part in prange(_PARTS):
        own, weight = sums[part], np.empty_like(means)
        height, narrowness = np.empty_like(means), np.empty_like(means)
        for k in range(len(means)):
            height[k], narrowness[k] = shares[k] / widths[k], real(-0.5) / widths[k] ** 2
        for value in x[part * len(x) // _PARTS : (part + 1) * len(x) // _PARTS]:
            total = real(0)
            for k in range(len(means)):
                weight[k] = height[k] * np.exp(narrowness[k] * (value - means[k]) ** 2)
                total += weight[k]
            for k in range(len(means)):
                share = weight[k] / total
                own[0, k] += share
                own[1, k] += share * value
                own[2, k] += share * value * value
    total, first, second = sums.sum(axis=0)
    return first / total, second / total - (first / total) ** 2, total / len(x)


@pair(mixture_step, mixture_step_port)
def _(n, real):
    parameters = (uniform(real, low, high, 5) for low, high in ((-2, 2), (0.5, 1), (0.1, 0.3)))
    return uniform(real, -3, 3, 2000 * n), *parameters
