"""Model-written programs from ten fields. Each case returns ``(f, args)`` with fresh arguments."""

import enum
import logging
import math
from abc import ABC, abstractmethod
from collections import namedtuple
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import erfc

LOG = logging.getLogger(__name__)


def graphics_ray_tracer():
    """Whitted ray tracing of spheres on a chequered floor, a whole image of rays at a time."""

    def unit(v):
        return v / np.linalg.norm(v, axis=-1, keepdims=True)

    def dot(a, b):
        return (a * b).sum(axis=-1)

    class Shape(ABC):
        mirror = 0.3

        @abstractmethod
        def intersect(self, origin, ray): ...

    class Sphere(Shape):
        def __init__(self, centre, radius, colour):
            self.centre, self.radius, self.colour = np.array(centre), radius, np.array(colour)

        def intersect(self, origin, ray):
            offset = origin - self.centre
            b = dot(offset, ray)
            with np.errstate(invalid="ignore"):
                t = -b - np.sqrt(b**2 - dot(offset, offset) + self.radius**2)
                return np.where(t > 1e-6, t, np.inf)

        def surface(self, point):
            return unit(point - self.centre), self.colour

    class Floor(Shape):
        mirror = 0.15

        def intersect(self, origin, ray):
            t = -origin[:, 1] / ray[:, 1]
            return np.where((t > 1e-6) & (t < 30), t, np.inf)

        def surface(self, point):
            dark = np.floor(point[:, ::2]).astype(int).sum(axis=1) % 2
            return np.broadcast_to([0.0, 1.0, 0.0], point.shape), (0.9 - 0.6 * dark)[:, None]

    def trace(scene, light, origin, ray, depth):
        distances = np.array([shape.intersect(origin, ray) for shape in scene])
        nearest = distances.min(axis=0)
        colour = np.tile([0.3, 0.45, 0.7], (len(ray), 1))
        for shape, t in zip(scene, distances):
            hit = np.isfinite(t) & (t == nearest)
            if not np.any(hit):
                continue
            point = origin[hit] + t[hit, None] * ray[hit]
            normal, albedo = shape.surface(point)
            point, to_light = point + 1e-4 * normal, unit(light - point)
            lit = np.all([np.isinf(other.intersect(point, to_light)) for other in scene], axis=0)
            shade = albedo * (0.1 + lit * np.maximum(dot(normal, to_light), 0))[:, None]
            if depth > 0:
                bounce = ray[hit] - 2 * dot(ray[hit], normal)[:, None] * normal
                shade = shade + shape.mirror * trace(scene, light, point, bounce, depth - 1)
            colour[hit] = shade
        return colour

    def render(scene, light, eye, width, height):
        y, x = np.mgrid[0.5 : -0.7 : height * 1j, -0.81 : 0.8 : width * 1j]
        ray = unit(np.dstack([x, y, np.ones_like(x)]).reshape(-1, 3))
        image = trace(scene, light, np.tile(eye, (len(ray), 1)), ray, depth=2)
        return (255 * image.clip(0, 1) ** (1 / 2.2)).astype(np.uint8).reshape(height, width, 3)

    scene = [
        Sphere([-0.8, 0.7, 3.1], 0.7, [0.9, 0.2, 0.1]),
        Sphere([0.7, 0.5, 2.4], 0.5, [0.1, 0.6, 0.3]),
    ]
    return render, (
        [*scene, Floor()],
        np.array([4.0, 6.0, -2.0]),
        np.array([0.03, 1.1, -0.5]),
        200,
        150,
    )


def telecom_coded_link_error_rate():
    """Bit error rate of a convolutional code over QPSK and OFDM in a multipath channel."""
    generators, memory = (0b111, 0b101), 2

    def parity(x):
        return bin(x).count("1") & 1

    def encode(bits):
        register, coded = 0, []
        for bit in np.append(bits, [0] * memory):
            register = (register >> 1) | (int(bit) << memory)
            coded += [parity(register & g) for g in generators]
        return np.array(coded)

    def viterbi(soft):
        states = 1 << memory
        signs = np.array([[1 - 2 * parity(r & g) for g in generators] for r in range(2 * states)])
        metric = np.array([0.0] + [-1e9] * (states - 1))
        choices = np.zeros((len(soft) // 2, states), dtype=np.uint8)
        for t, pair in enumerate(soft.reshape(-1, 2)):
            branches = (np.tile(metric, 2) + signs @ pair).reshape(states, 2)
            choices[t], metric = branches.argmax(1), branches.max(1)
        state, bits = 0, []
        for row in choices[::-1]:
            bits.insert(0, state >> (memory - 1))
            state = ((state << 1) | int(row[state])) & (states - 1)
        return np.array(bits[:-memory])

    def send(coded, taps, snr_db, rng, prefix=8):
        symbols = ((1 - 2 * coded[0::2]) + 1j * (1 - 2 * coded[1::2])) / math.sqrt(2)
        block = np.fft.ifft(symbols, norm="ortho")
        received = np.convolve(np.concatenate((block[-prefix:], block)), taps)
        noise = rng.normal(scale=10 ** (-snr_db / 20) / math.sqrt(2), size=(2, len(received)))
        received += noise[0] + 1j * noise[1]
        spectrum = np.fft.fft(received[prefix : prefix + len(block)], norm="ortho")
        matched = spectrum * np.conj(np.fft.fft(taps, len(block)))
        return np.column_stack((matched.real, matched.imag)).flatten()

    def sweep(profile, snrs, rng, payload=62, enough=40, max_frames=15):
        curve = []
        for snr in snrs:
            errors = frames = 0
            while errors < enough and frames < max_frames:
                taps = np.sqrt(profile / profile.sum()) * np.exp(
                    2j * np.pi * rng.random(len(profile))
                )
                bits, order = rng.integers(0, 2, payload), rng.permutation(2 * (payload + memory))
                soft = np.empty(len(order))
                soft[order] = send(encode(bits)[order], taps, snr, rng)
                errors += np.count_nonzero(viterbi(soft) != bits)
                frames += 1
            curve.append(errors / (frames * payload))
            LOG.info(f"{snr:4.1f} dB: {errors} errors in {frames} frames")
        return np.array(curve), 0.5 * erfc(np.sqrt(10 ** (snrs / 10) / 2))

    return sweep, (np.exp(-np.arange(4.0)), np.array([0.0, 2, 4, 6, 8]), np.random.default_rng(31))


def operations_research_branch_and_bound():
    """Choose projects under several budgets: a tableau simplex inside branch and bound."""

    class Status(enum.Enum):
        OPTIMAL = 0
        INFEASIBLE = 1
        UNBOUNDED = 2

    Solution = namedtuple("Solution", ["status", "value", "x"], defaults=[None, None])

    def simplex(c, A, b):
        m, n = A.shape
        if (b < 0).any():
            return Solution(Status.INFEASIBLE)
        T = np.zeros((m + 1, n + m + 1))
        T[:m, :n], T[:m, n:-1], T[:m, -1], T[-1, :n] = A, np.eye(m), b, -c
        basis = list(range(n, n + m))
        while T[-1, :-1].min() < -1e-9:
            col = int(np.argmin(T[-1, :-1]))
            rows = np.where(T[:m, col] > 1e-9)[0]
            if rows.size == 0:
                return Solution(Status.UNBOUNDED)
            row = rows[np.argmin(T[rows, -1] / T[rows, col])]
            T[row] /= T[row, col]
            others = np.arange(m + 1) != row
            T[others] -= np.outer(T[others, col], T[row])
            basis[row] = col
        x = np.zeros(n + m)
        x[basis] = T[:m, -1]
        return Solution(Status.OPTIMAL, T[-1, -1], x[:n])

    def select_projects(profit, usage, budget):
        n = len(profit)
        best_value, best, explored = 0.0, np.zeros(n, dtype=bool), 0
        stack = [np.full(n, -1)]
        while stack:
            decided = stack.pop()
            explored += 1
            free, taken = decided < 0, decided == 1
            A = np.vstack([usage[:, free], np.eye(free.sum())])
            b = np.concatenate([budget - usage @ taken, np.ones(free.sum())])
            relaxed = simplex(profit[free], A, b)
            if relaxed.status is not Status.OPTIMAL:
                continue
            bound = relaxed.value + profit[taken].sum()
            if bound <= best_value + 1e-7:
                continue
            x = taken.astype(float)
            x[free] = relaxed.x
            if np.allclose(x, np.rint(x), atol=1e-7):
                best_value, best = bound, x > 0.5
                continue
            for choice in (0, 1):
                child = decided.copy()
                child[np.argmin(np.abs(x - 0.5))] = choice
                stack.append(child)
        return best_value, np.flatnonzero(best).tolist(), explored

    rng = np.random.default_rng(32)
    usage = rng.uniform(1, 10, (3, 13))
    return select_projects, (usage.mean(0) + rng.uniform(0, 4, 13), usage, 0.45 * usage.sum(1))


def macroeconomics_aiyagari_equilibrium():
    """Household saving by the endogenous grid method, and the rate that clears the market."""

    @dataclass(frozen=True)
    class Economy:
        beta: float = 0.92
        gamma: float = 2.0
        alpha: float = 0.36
        delta: float = 0.08
        r: float = 0.03

        @property
        def capital(self):
            return (self.alpha / (self.r + self.delta)) ** (1 / (1 - self.alpha))

        @property
        def wage(self):
            return (1 - self.alpha) * self.capital**self.alpha

    def saving_policy(e, grid, skill, P):
        cash = (1 + e.r) * grid + e.wage * skill[:, None]
        c, distance = 0.2 * cash, np.inf
        while distance > 1e-6:
            today = (e.beta * (1 + e.r) * P @ c**-e.gamma) ** (-1 / e.gamma)
            saving = np.array([np.interp(m, k + grid, grid) for m, k in zip(cash, today)])
            distance, c = np.abs(cash - saving - c).max(), cash - saving
        return saving

    def stationary(saving, grid, P):
        upper = np.searchsorted(grid, saving).clip(1, len(grid) - 1)
        share = (grid[upper] - saving) / (grid[upper] - grid[upper - 1])
        mass = np.full(saving.shape, 1 / saving.size)
        for _ in range(1000):
            moved = np.zeros_like(mass)
            for s in range(len(P)):
                moved[s] += np.bincount(upper[s] - 1, mass[s] * share[s], len(grid))
                moved[s] += np.bincount(upper[s], mass[s] * (1 - share[s]), len(grid))
            mass, old = P.T @ moved, mass
            if np.abs(mass - old).sum() < 1e-6:
                break
        return mass

    def equilibrium(economy, grid, skill, P):
        P = P / P.sum(axis=1, keepdims=True)
        skill = skill / (np.linalg.matrix_power(P, 200)[0] @ skill)
        low, high, path = 0.0, 1 / economy.beta - 1, []
        while high - low > 5e-4:
            economy = replace(economy, r=(low + high) / 2)
            wealth = stationary(saving_policy(economy, grid, skill, P), grid, P).sum(axis=0)
            excess = wealth @ grid - economy.capital
            low, high = (low, economy.r) if excess > 0 else (economy.r, high)
            path.append((economy.r, excess))
        lorenz = np.cumsum(wealth * grid) / (wealth @ grid)
        return economy, 1 - np.sum(wealth * (lorenz + np.r_[0, lorenz[:-1]])), np.array(path)

    P = np.array([[0.8, 0.18, 0.02], [0.1, 0.8, 0.1], [0.02, 0.18, 0.8]])
    return equilibrium, (Economy(), 30 * np.linspace(0, 1, 80) ** 2, np.array([0.4, 1.0, 2.0]), P)


def population_genetics_selection_scan():
    """Wright-Fisher evolution of two demes with recombination, then diversity statistics."""

    def next_generation(haplotypes, effects, rng, crossover=0.01, mutation=2e-4):
        n, sites = haplotypes.shape
        fitness = np.exp(haplotypes @ effects)
        mothers, fathers = rng.choice(n, size=(2, n), p=fitness / fitness.sum())
        switches = np.cumsum(rng.random((n, sites)) < crossover, axis=1) % 2 == 1
        children = np.where(switches, haplotypes[mothers], haplotypes[fathers])
        flips = rng.poisson(mutation * children.size)
        children.flat[rng.integers(children.size, size=flips)] ^= 1
        return children

    def tajimas_d(window):
        n, derived = len(window), window.sum(axis=0)
        segregating = np.count_nonzero((derived > 0) & (derived < n))
        if segregating == 0:
            return float("nan")
        a1, a2 = (sum(1 / i**power for i in range(1, n)) for power in (1, 2))
        c1 = (n + 1) / (3 * (n - 1)) - 1 / a1
        c2 = 2 * (n * n + n + 3) / (9 * n * (n - 1)) - (n + 2) / (a1 * n) + a2 / a1**2
        pi = np.sum(2 * derived * (n - derived)) / (n * (n - 1))
        variance = c1 / a1 * segregating + c2 / (a1**2 + a2) * segregating * (segregating - 1)
        return (pi - segregating / a1) / math.sqrt(variance)

    def evolve(founders, effects, generations, migrants=1, seed=3):
        rng = np.random.default_rng(seed)
        demes = {"coast": founders.copy(), "inland": founders.copy()}
        target, trajectory, fixed_at = int(np.argmax(effects)), [], None
        for generation in range(generations):
            for name, sign in (("coast", 1), ("inland", -1)):
                demes[name] = next_generation(demes[name], sign * effects, rng)
            if generation % 5 == 0:
                a, b = demes.values()
                a[:migrants], b[:migrants] = b[:migrants].copy(), a[:migrants].copy()
            trajectory.append([deme[:, target].mean() for deme in demes.values()])
            if fixed_at is None and trajectory[-1][0] > 0.95:
                fixed_at = generation
        p = np.stack([deme.mean(axis=0) for deme in demes.values()])
        with np.errstate(divide="ignore", invalid="ignore"):
            fst = p.var(axis=0) / (p.mean(axis=0) * (1 - p.mean(axis=0)))
        scan = [tajimas_d(window) for window in np.array_split(demes["coast"], 6, axis=1)]
        return np.array(trajectory), fixed_at, np.nan_to_num(fst), np.nanmean(fst), scan

    rng = np.random.default_rng(34)
    founders = (rng.random((120, 90)) < rng.uniform(0.1, 0.6, 90)).astype(np.int8)
    effects = np.zeros(90)
    effects[40] = 0.15
    return evolve, (founders, effects, 90)


def medical_pet_reconstruction():
    """Ordered-subsets reconstruction of an emission scan, with a median root prior."""

    class Projector:
        def __init__(self, size, angles):
            self.size, self.bins = size, int(size * 1.5)
            y, x = np.indices((size, size)) - (size - 1) / 2
            self.views = []
            for angle in angles:
                s = (x * np.cos(angle) + y * np.sin(angle)).ravel() + (self.bins - 1) / 2
                fraction, whole = np.modf(s)
                self.views.append((whole.astype(np.intp), fraction))

        def forward(self, image, view):
            left, w = self.views[view]
            row = np.bincount(left, weights=image.ravel() * (1 - w), minlength=self.bins)
            return row + np.bincount(left + 1, weights=image.ravel() * w, minlength=self.bins)

        def back(self, row, view):
            left, w = self.views[view]
            return (row.take(left) * (1 - w) + row.take(left + 1) * w).reshape(self.size, -1)

    def local_median(image):
        shifts = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
        return np.median([np.roll(image, shift, axis=(0, 1)) for shift in shifts], axis=0)

    def reconstruct(sinogram, angles, size, subsets=4, beta=0.2, background=0.5, callback=None):
        scanner = Projector(size, angles)
        image, deviances = np.ones((size, size)), []
        for epoch in range(12):
            deviance = 0.0
            for first in range(subsets):
                views = range(first, len(angles), subsets)
                correction = np.zeros_like(image)
                for view in views:
                    expected = scanner.forward(image, view) + background
                    correction += scanner.back(sinogram[view] / expected, view)
                    deviance += np.sum(expected - sinogram[view] * np.log(expected))
                smooth = local_median(image) + 1e-9
                image *= correction / len(views) / (1 + beta * (image - smooth) / smooth)
            deviances.append(deviance)
            if callback is not None:
                callback(epoch, image)
            if epoch > 1 and math.isclose(deviances[-1], deviances[-2], rel_tol=1e-5):
                break
        lesion = image > 0.6 * image.max()
        return image, deviances, {"volume": int(lesion.sum()), "uptake": image[lesion].mean()}

    y, x = np.ogrid[-1:1:40j, -1:1:40j]
    phantom = 2.0 * (x**2 / 0.7 + y**2 / 0.5 < 1) + 8.0 * ((x - 0.3) ** 2 + y**2 < 0.03)
    angles = np.linspace(0.01, np.pi, 36, endpoint=False)
    clean = np.array([Projector(40, [angle]).forward(phantom, 0) for angle in angles])
    return reconstruct, (np.random.default_rng(35).poisson(clean + 0.5).astype(float), angles, 40)


def actuarial_reserve_bootstrap():
    """Chain-ladder claims reserves with an over-dispersed Poisson bootstrap."""

    def development_factors(cumulative):
        n = len(cumulative)
        sums = [cumulative[: n - j - 1, j : j + 2].sum(axis=0) for j in range(n - 1)]
        if any(before <= 0 for before, _ in sums):
            raise ArithmeticError("a development year has no positive claims")
        return np.array([after / before for before, after in sums])

    def fitted_increments(increments):
        cumulative = np.nancumsum(increments, axis=1)
        factors = development_factors(cumulative)
        reported = np.append(1 / np.cumprod(factors[::-1])[::-1], 1.0)
        ultimate = np.fliplr(cumulative).diagonal() / reported[::-1]
        return np.outer(ultimate, np.diff(reported, prepend=0))

    def bootstrap(triangle, simulations, rng, discount=0.03):
        n = len(triangle)
        past = ~np.isnan(triangle)
        fitted = fitted_increments(triangle)
        residuals = ((triangle - fitted) / np.sqrt(fitted))[past]
        freedom = past.sum() - (2 * n - 1)
        dispersion = np.sum(residuals**2) / freedom
        residuals *= np.sqrt(past.sum() / freedom)
        years_ahead = np.add.outer(np.arange(n), np.arange(n)) - (n - 1)
        present_value = np.where(past, 0, (1 + discount) ** -(years_ahead - 0.5))
        reserves, rejected = [], 0
        while len(reserves) < simulations:
            pseudo = np.full_like(triangle, np.nan)
            pseudo[past] = fitted[past] + rng.choice(residuals, past.sum()) * np.sqrt(fitted[past])
            try:
                mean = fitted_increments(pseudo)
            except ArithmeticError:
                rejected += 1
                continue
            paid = np.sign(mean) * rng.gamma(np.abs(mean) / dispersion, dispersion)
            reserves.append((paid * present_value).sum(axis=1))
        totals = np.sort(np.sum(reserves, axis=1))
        tail = totals[int(0.95 * simulations) :]
        return {
            "best_estimate": round(float((fitted * present_value).sum()), 2),
            "by_year": np.mean(reserves, axis=0),
            "error": np.std(reserves, axis=0, ddof=1),
            "value_at_risk": {level: np.percentile(totals, level) for level in (75, 95, 99.5)},
            "shortfall": tail.mean(),
            "rejected": rejected,
        }

    rng = np.random.default_rng(36)
    triangle = np.outer(rng.uniform(4e3, 6e3, 10), 0.7 ** np.arange(10)) * rng.gamma(
        60, 1 / 60, (10, 10)
    )
    triangle[np.add.outer(np.arange(10), np.arange(10)) > 9] = np.nan
    return bootstrap, (triangle, 300, rng)


def grad_quantum_circuit_energy():
    """Energy of a layered variational circuit under a transverse-field spin Hamiltonian."""
    pauli = {
        "X": np.array([[0, 1], [1, 0]], dtype=complex),
        "Y": np.array([[0, -1j], [1j, 0]]),
        "Z": np.diag([1.0 + 0j, -1.0]),
    }
    cnot = np.eye(4)[[0, 1, 3, 2]].reshape(2, 2, 2, 2)

    class Register:
        def __init__(self, qubits):
            self.state = np.zeros((2,) * qubits, dtype=complex)
            self.state[(0,) * qubits] = 1
            self.depth = 0

        def apply(self, gate, *wires):
            k = len(wires)
            moved = np.tensordot(gate, self.state, axes=(list(range(k, 2 * k)), wires))
            self.state = np.moveaxis(moved, range(k), wires)
            self.depth += 1
            return self

        def rotate(self, axis, angle, wire):
            gate = np.cos(angle / 2) * np.eye(2) - 1j * np.sin(angle / 2) * pauli[axis]
            return self.apply(gate, wire)

        def expectation(self, word):
            ket = self.state
            for wire, letter in enumerate(word):
                if letter != "I":
                    ket = np.moveaxis(np.tensordot(pauli[letter], ket, (1, wire)), 0, wire)
            return np.vdot(self.state, ket).real

    def energy(angles, hamiltonian):
        _, qubits, _ = angles.shape
        register = Register(qubits)
        for layer in angles:
            for wire, (theta, phi) in enumerate(layer):
                register.rotate("Y", theta, wire).rotate("Z", phi, wire)
            for wire in [*range(0, qubits - 1, 2), *range(1, qubits - 1, 2)]:
                register.apply(cnot, wire, wire + 1)
        assert abs(np.linalg.norm(register.state) - 1) < 1e-9, "the circuit is not unitary"
        return sum(weight * register.expectation(word) for word, weight in hamiltonian.items())

    n = 12
    hamiltonian = {("I" * k + "ZZ").ljust(n, "I"): -1.0 for k in range(n - 1)}
    hamiltonian |= {("I" * k + "X").ljust(n, "I"): -0.7 for k in range(n)}
    return energy, (np.random.default_rng(37).normal(0, 0.2, (20, n, 2)), hamiltonian)


def grad_aerodynamics_wing_twist():
    """Induced drag of a swept wing trimmed to a given lift, by a vortex lattice."""

    def segment(points, a, b):
        r1, r2 = points[:, None] - a, points[:, None] - b
        n1, n2 = np.linalg.norm(r1, axis=2), np.linalg.norm(r2, axis=2)
        strength = (n1 + n2) / (n1 * n2 * (n1 * n2 + np.einsum("ijk,ijk->ij", r1, r2)))
        return np.cross(r1, r2) * strength[..., None] / (4 * np.pi)

    def horseshoes(points, left, right):
        wake = np.array([1e3, 0, 0])
        legs = [(left + wake, left), (left, right), (right, right + wake)]
        return sum(segment(points, a, b) for a, b in legs)

    def drag(design, wing, lift_targets, panels=200):
        twist_knots, chord_knots = np.split(design, 2)
        edges = -np.cos(np.linspace(0, np.pi, panels + 1)) * wing["span"] / 2
        y, width = (edges[:-1] + edges[1:]) / 2, np.ediff1d(edges)
        station, knots = np.abs(2 * y / wing["span"]), np.linspace(0, 1, len(twist_knots))
        twist = np.radians(np.interp(station, knots, twist_knots))
        chord = np.interp(station, knots, chord_knots)
        area, sweep = chord @ width, math.tan(math.radians(wing.get("sweep", 0.0)))
        corners = np.stack([np.abs(edges) * sweep, edges, np.zeros_like(edges)], axis=1)
        control = np.stack([np.abs(y) * sweep + chord / 2, y, np.zeros(panels)], axis=1)
        influence = horseshoes(control, corners[:-1], corners[1:])[..., 2]
        trefftz = (1 / (y[:, None] - edges[:-1]) - 1 / (y[:, None] - edges[1:])) / (2 * np.pi)

        def loading(alpha):
            circulation = np.linalg.solve(influence, -np.sin(alpha + twist))
            return circulation, 2 * circulation @ width / area

        total = 0.0
        for target, weight in lift_targets:
            alpha = 0.0
            for _ in range(20):
                circulation, lift = loading(alpha)
                if abs(lift - target) < 1e-11:
                    break
                alpha -= (lift - target) * 1e-3 / (loading(alpha + 1e-3)[1] - lift)
            induced = np.sum(circulation * (trefftz @ circulation) * width) / area
            section = 2 * circulation / chord
            profile = np.average(np.polyval([0.006, -0.002, 0.007], section), weights=chord * width)
            stall = np.log(np.exp(20 * (section - 1.1)).sum() + 1) / 20
            total += weight * (induced + profile + 0.1 * stall)
        return 100 * total

    design = np.array([2.0, 1.2, 0.1, -1.5, 1.8, 1.5, 1.1, 0.6])
    return drag, (
        design,
        {"span": 12.0, "sweep": 15.0},
        [(0.3, 0.2), (0.5, 0.5), (0.7, 0.2), (0.9, 0.1)],
    )


def grad_climate_energy_balance_fit():
    """Misfit of a seasonal, diffusive energy-balance climate with an ice-albedo feedback."""

    def insolation(latitude, day, solar=1361.0):
        declination = -np.deg2rad(23.44) * np.cos(2 * np.pi * (day + 10) / 365)
        sunset = np.arccos(np.clip(-np.tan(latitude) * np.tan(declination), -1, 1))
        height = sunset * np.sin(latitude) * np.sin(declination)
        return solar / np.pi * (height + np.cos(latitude) * np.cos(declination) * np.sin(sunset))

    def thomas(lower, diagonal, upper, rhs):
        d, x = diagonal.copy(), rhs.copy()
        for i in range(1, len(d)):
            w = lower[i - 1] / d[i - 1]
            d[i] -= w * upper[i - 1]
            x[i] -= w * x[i - 1]
        x[-1] /= d[-1]
        for i in range(len(d) - 2, -1, -1):
            x[i] = (x[i] - upper[i] * x[i + 1]) / d[i]
        return x

    class Planet:
        def __init__(self, bands, **physics):
            for name, value in physics.items():
                setattr(self, name, value)
            self.edges = np.linspace(-1, 1, bands + 1)
            self.latitude = np.arcsin((self.edges[1:] + self.edges[:-1]) / 2)
            self.T = 28 - 40 * np.sin(self.latitude) ** 2

        def years(self, co2, steps=24):
            k = self.diffusion * (1 - self.edges**2) * (len(self.T) / 2) ** 2
            inertia = self.capacity * steps
            diagonal = inertia + self.feedback + k[1:] + k[:-1]
            for ppm in co2:
                seasons = []
                for day in np.arange(steps) * 365 / steps:
                    albedo = 0.3 + self.ice * (1 - np.tanh((self.T + 8) / 6)) / 2
                    heating = (1 - albedo) * insolation(self.latitude, day) - 207
                    rhs = inertia * self.T + heating + 5.35 * np.log(ppm / 280)
                    self.T = thomas(-k[1:-1], diagonal, -k[1:-1], rhs)
                    seasons.append(self.T)
                yield np.mean(seasons), np.ptp(seasons, axis=0)

    def misfit(theta, co2, record):
        names = ["diffusion", "feedback", "capacity", "ice"]
        planet = Planet(18, **dict(zip(names, theta)))
        means, ranges = map(np.array, zip(*planet.years(co2)))
        anomaly = means[8:] - means[8:13].mean()
        return np.mean((anomaly - record[8:]) ** 2) + 0.01 * (ranges[-1].max() - 14) ** 2

    co2 = 300 * 1.01 ** np.arange(30)
    record = 0.025 * (np.arange(30) - 10) + np.random.default_rng(39).normal(0, 0.05, 30)
    return misfit, (np.array([0.6, 2.0, 6.0, 0.25]), co2, record)


CASES = [
    graphics_ray_tracer,
    telecom_coded_link_error_rate,
    operations_research_branch_and_bound,
    macroeconomics_aiyagari_equilibrium,
    population_genetics_selection_scan,
    medical_pet_reconstruction,
    actuarial_reserve_bootstrap,
]

GRAD_CASES = [
    grad_quantum_circuit_energy,
    grad_aerodynamics_wing_twist,
    grad_climate_energy_balance_fit,
]
