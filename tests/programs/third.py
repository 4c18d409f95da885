"""Model-written programs from ten fields. Each case returns ``(f, args)`` with fresh arguments."""

import functools
import heapq
import itertools
import logging
import math
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from scipy.special import erf, expit, logsumexp

logger = logging.getLogger(__name__)


def quantum_chemistry_hartree_fock():
    """Restricted Hartree-Fock with DIIS for a hydrogen chain in s-type Gaussians."""

    def boys(t):
        root = np.sqrt(np.maximum(t, 1e-14))
        return 0.5 * np.sqrt(np.pi) * erf(root) / root

    def integrals(atoms, exponents):
        centre, a = np.repeat(atoms, len(exponents), axis=0), np.tile(exponents, len(atoms))
        p = a[:, None] + a
        reduced = np.outer(a, a) / p
        r2 = ((centre[:, None] - centre) ** 2).sum(-1)
        K = np.outer(*[(2 * a / np.pi) ** 0.75] * 2) * np.exp(-reduced * r2)
        P = ((a[:, None] * centre)[:, None] + a[:, None] * centre) / p[..., None]
        S = K * (np.pi / p) ** 1.5
        core = reduced * (3 - 2 * reduced * r2) * S
        for nucleus in atoms:
            core -= 2 * np.pi / p * K * boys(p * ((P - nucleus) ** 2).sum(-1))
        product, total = np.multiply.outer(p, p), np.add.outer(p, p)
        far = ((P[:, :, None, None] - P) ** 2).sum(-1)
        eri = 2 * np.pi**2.5 / (product * np.sqrt(total)) * boys(product / total * far)
        return S, core, eri * np.multiply.outer(K, K)

    def scf(atoms, exponents):
        S, core, eri = integrals(atoms, exponents)
        w, U = np.linalg.eigh(S)
        X = U / np.sqrt(w) @ U.T
        fock, focks, errors = core, [], []
        for cycle in range(1, 41):
            levels, C = np.linalg.eigh(X @ fock @ X)
            occupied = (X @ C)[:, : len(atoms) // 2]
            D = 2 * occupied @ occupied.T
            fock = core + np.einsum("pqrs,rs->pq", eri, D) - np.einsum("prqs,rs->pq", eri, D) / 2
            energy = np.sum(D * (core + fock)) / 2
            error = fock @ D @ S - S @ D @ fock
            logger.debug("cycle %2d  E = %.10f", cycle, energy)
            if np.abs(error).max() < 1e-6:
                break
            focks, errors = focks[-2:] + [fock], errors[-2:] + [error]
            B = -np.ones((len(focks) + 1,) * 2)
            B[-1, -1] = 0
            B[:-1, :-1] = [[np.vdot(e, f) for f in errors] for e in errors]
            weights = np.linalg.solve(B, -np.eye(len(B))[-1])
            fock = sum(c * f for c, f in zip(weights, focks))
        repulsion = sum(1 / np.linalg.norm(a - b) for a, b in itertools.combinations(atoms, 2))
        return energy + repulsion, np.diag(D @ S).reshape(len(atoms), -1).sum(1)

    def dissociation_curve(atoms, exponents, stretches):
        energies, charges = zip(*(scf(atoms * s, exponents) for s in stretches))
        a, b, _ = np.polyfit(stretches, energies, 2)
        return np.array(energies), np.array(charges), -b / (2 * a)

    atoms = np.array([[0.1 * k * k, 0, 1.5 * k + 0.6 * (k // 2)] for k in range(6)])
    return dissociation_curve, (atoms, np.array([1.33, 0.2]), np.linspace(0.85, 1.2, 8))


def neuroscience_spiking_network():
    """Leaky integrate-and-fire neurons with delays, refractoriness and plastic synapses."""

    class Population:
        def __init__(self, size, tau=20.0, threshold=-50.0, rest=-65.0):
            self.tau, self.threshold, self.rest = tau, threshold, rest
            self.v = np.full(size, rest)
            self.refractory = np.zeros(size, dtype=int)
            self.trace = np.zeros(size)

        def advance(self, current, dt):
            active = self.refractory == 0
            self.v[active] += dt / self.tau * (self.rest - self.v[active] + current[active])
            self.refractory[~active] -= 1
            fired = np.nonzero(self.v >= self.threshold)[0]
            self.v[fired], self.refractory[fired] = self.rest, round(2.0 / dt)
            self.trace *= math.exp(-dt / 15.0)
            self.trace[fired] += 1
            return fired

    def simulate(weights, drive, rng, duration=400.0, dt=0.5, delay=3):
        cells = Population(len(drive))
        in_flight = deque([np.zeros(len(drive)) for _ in range(delay)], maxlen=delay)
        synaptic = np.zeros(len(drive))
        times, senders = [], []
        for step in range(int(duration / dt)):
            synaptic += in_flight[0] - dt / 5.0 * synaptic
            noise = 4.0 * rng.standard_normal(len(drive))
            fired = cells.advance(drive + synaptic + noise, dt)
            in_flight.append(weights[:, fired].sum(axis=1))
            if fired.size:
                weights[fired] += 0.002 * cells.trace * (weights[fired] > 0)
                np.minimum(weights, 2.0, out=weights)
                times.extend([step * dt] * len(fired))
                senders.extend(fired)
        times, senders = np.array(times), np.array(senders)
        intervals = [np.diff(times[senders == cell]) for cell in range(10)]
        irregularity = [gaps.std() / gaps.mean() for gaps in intervals if len(gaps) > 2]
        return {
            "rates": np.bincount(senders, minlength=len(drive)) * 1000 / duration,
            "psth": np.histogram(times, bins=20, range=(0, duration))[0],
            "cv": np.mean(irregularity),
        }

    rng = np.random.default_rng(21)
    weights = rng.uniform(0.2, 1.0, (100, 100)) * (rng.random((100, 100)) < 0.15)
    weights[:, 80:] *= -4
    return simulate, (weights, rng.uniform(15, 21, 100), rng)


def queueing_call_centre_staffing():
    """Discrete-event simulation of impatient callers, with staff added until service is good."""

    def arrivals(rates, rng):
        t, peak = 0.0, rates.max()
        while (t := t + rng.exponential(1 / peak)) < 60 * len(rates):
            if rng.uniform() < rates[int(t // 60)] / peak:
                yield t

    def one_day(rates, agents, rng, mean_talk=4.0, mean_patience=3.0):
        free_at = [0.0] * agents
        waits, abandoned, busy = [], 0, 0.0
        for t in arrivals(rates, rng):
            wait = max(0.0, free_at[0] - t)
            if wait > rng.exponential(mean_patience):
                abandoned += 1
                continue
            talk = rng.lognormal(math.log(mean_talk) - 0.125, 0.5)
            heapq.heapreplace(free_at, t + wait + talk)
            waits.append(wait)
            busy += talk
        waits = np.array(waits)
        return {
            "service_level": np.sum(waits < 1 / 3) / (len(waits) + abandoned),
            "p95_wait": np.percentile(waits, 95),
            "abandoned": abandoned,
            "occupancy": busy / (agents * 60 * len(rates)),
        }

    def erlang_c(load, agents):
        blocking = 1.0
        for k in range(1, agents + 1):
            blocking = load * blocking / (k + load * blocking)
        return blocking / (1 - load / agents * (1 - blocking))

    def staff(rates, target, days=3, seed=7):
        if not 0 < target < 1:
            raise ValueError("the target is a fraction")
        load = 4.0 * rates.mean()
        table = []
        for agents in itertools.count(math.ceil(load)):
            runs = [one_day(rates, agents, np.random.default_rng(seed + d)) for d in range(days)]
            means = {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}
            table.append({"agents": agents, "erlang": erlang_c(load, agents), **means})
            if means["service_level"] >= target:
                return agents, table

    return staff, (np.array([0.9, 1.6, 2.2, 1.9, 1.3, 1.7, 1.1]), 0.9)


def seismology_shot_gather():
    """Acoustic finite differences with a sponge boundary, and first-break picking."""

    @dataclass(frozen=True)
    class Survey:
        spacing: float
        frequency: float
        source: tuple
        receivers: np.ndarray
        duration: float

    def ricker(t, frequency):
        arg = (np.pi * frequency * (t - 1.2 / frequency)) ** 2
        return (1 - 2 * arg) * np.exp(-arg)

    def laplacian(u):
        out = -5.0 * u[2:-2, 2:-2]
        out += 4 / 3 * (u[1:-3, 2:-2] + u[3:-1, 2:-2] + u[2:-2, 1:-3] + u[2:-2, 3:-1])
        out -= 1 / 12 * (u[:-4, 2:-2] + u[4:, 2:-2] + u[2:-2, :-4] + u[2:-2, 4:])
        return out

    def pick(trace, short=5, long=40):
        energy = np.concatenate(([0], np.cumsum(trace**2)))
        sta = (energy[long:] - energy[long - short : -short]) / short
        lta = (energy[long:] - energy[:-long]) / long
        triggers = np.argwhere(sta > 4 * lta + 1e-4 * sta.max())
        return triggers[0, 0] + long if len(triggers) else -1

    def shoot(velocity, survey, dt=1e-3, sponge=15):
        courant = velocity.max() * dt / survey.spacing
        assert courant < 0.6, f"unstable: Courant number {courant:.2f}"
        c2 = (np.pad(velocity, sponge, mode="edge") * dt / survey.spacing) ** 2
        taper = np.exp(-((0.02 * np.arange(sponge, 0, -1)) ** 2))
        damp = np.outer(*(np.r_[taper, np.ones(n), taper[::-1]] for n in velocity.shape))
        previous, current = np.zeros_like(c2), np.zeros_like(c2)
        sz, sx = (k + sponge for k in survey.source)
        wavelet = ricker(np.arange(0, survey.duration, dt), survey.frequency)
        gather, snapshots = np.empty((len(wavelet), len(survey.receivers))), {}
        for it, amplitude in enumerate(wavelet):
            following = 2 * current - previous
            following[2:-2, 2:-2] += c2[2:-2, 2:-2] * laplacian(current)
            following[sz, sx] += amplitude
            previous, current = current * damp, following * damp
            gather[it] = current[sponge + 1, survey.receivers + sponge]
            if it and it % 150 == 0:
                snapshots[it] = current[sponge:-sponge, sponge:-sponge].astype(np.float32)
        return gather, np.apply_along_axis(pick, 0, gather) * dt, snapshots

    depth = np.arange(50)[:, None] + 0.1 * np.arange(80)
    velocity = np.select([depth < 18, depth < 36], [1600.0, 2300.0], 3100.0)
    return shoot, (velocity, Survey(8.0, 18.0, (2, 10), np.arange(16, 76, 4), 0.4))


def ecology_animal_movement_hmm():
    """Baum-Welch on step counts from tagged animals, then Viterbi decoding of behaviour."""

    class PoissonHMM:
        def __init__(self, rates, stickiness=0.8):
            k = len(rates)
            self.rates = np.array(rates, dtype=float)
            self.start = np.ones(k) / k
            self.transition = np.full((k, k), (1 - stickiness) / (k - 1))
            np.fill_diagonal(self.transition, stickiness)

        def log_emission(self, counts):
            return counts[:, None] * np.log(self.rates) - self.rates

        def expectations(self, counts):
            b = np.exp(self.log_emission(counts))
            alpha, beta, scale = np.empty_like(b), np.ones_like(b), np.empty(len(b))
            for t in range(len(b)):
                alpha[t] = b[t] * (self.start if t == 0 else alpha[t - 1] @ self.transition)
                scale[t] = alpha[t].sum()
                alpha[t] /= scale[t]
            for t in reversed(range(len(b) - 1)):
                beta[t] = self.transition @ (b[t + 1] * beta[t + 1]) / scale[t + 1]
            pairs = self.transition * (alpha[:-1].T @ (b[1:] * beta[1:] / scale[1:, None]))
            return alpha * beta, pairs, np.log(scale).sum()

        def fit(self, tracks, tol=1e-2):
            self.history_ = []
            for _ in range(25):
                posteriors, pairs, logliks = zip(*map(self.expectations, tracks))
                self.history_.append(sum(logliks))
                if len(self.history_) > 1 and self.history_[-1] - self.history_[-2] < tol:
                    break
                gamma, moves = np.vstack(posteriors), np.sum(pairs, axis=0)
                self.start = np.mean([g[0] for g in posteriors], axis=0)
                self.transition = moves / moves.sum(axis=1, keepdims=True)
                self.rates = np.concatenate(tracks) @ gamma / gamma.sum(axis=0)
            return self

        def decode(self, counts):
            emission = self.log_emission(counts)
            best, pointers = np.log(self.start + 1e-12) + emission[0], []
            for row in emission[1:]:
                candidates = best[:, None] + np.log(self.transition)
                pointers.append(candidates.argmax(axis=0))
                best = candidates.max(axis=0) + row
            path = [best.argmax()]
            while pointers:
                path.append(pointers.pop()[path[-1]])
            return np.array(path[::-1])

    def time_budget(tracks, guess):
        model = PoissonHMM(guess).fit(list(tracks.values()))
        paths = {animal: model.decode(counts) for animal, counts in tracks.items()}
        return model, {k: np.bincount(path, minlength=3) / len(path) for k, path in paths.items()}

    rng = np.random.default_rng(23)
    bouts = {"elk-1": 18, "elk-2": 25, "elk-3": 14}
    tracks = {k: rng.poisson(rng.choice([1, 6, 15], n).repeat(9)) for k, n in bouts.items()}
    return time_budget, (tracks, np.array([2.0, 5.0, 11.0]))


def cosmology_supernova_mcmc():
    """Fit the Hubble diagram with an affine-invariant ensemble sampler."""

    def distance_modulus(z, h0, matter):
        grid = np.linspace(0, z.max(), 64)
        inverse = 1 / np.sqrt(matter * (1 + grid) ** 3 + 1 - matter)
        comoving = np.insert(np.cumsum((inverse[1:] + inverse[:-1]) / 2 * np.diff(grid)), 0, 0)
        return 5 * np.log10((1 + z) * 299792.458 / h0 * np.interp(z, grid, comoving)) + 25

    def log_posterior(theta, z, mu, sigma):
        h0, matter, scatter = theta
        if not (50 < h0 < 100 and 0 < matter < 1 and scatter > 0):
            return -np.inf
        variance = sigma**2 + scatter**2
        residual = mu - distance_modulus(z, h0, matter)
        return -0.5 * np.sum(residual**2 / variance + np.log(variance))

    def stretch_moves(density, walkers, rng, a=2.0):
        count, dim = walkers.shape
        logp = np.array([density(w) for w in walkers])
        while True:
            accepted = 0
            for k in range(count):
                partner = walkers[(k + rng.integers(1, count)) % count]
                stretch = ((a - 1) * rng.random() + 1) ** 2 / a
                proposal = partner + stretch * (walkers[k] - partner)
                new = density(proposal)
                if np.log(rng.random()) < (dim - 1) * np.log(stretch) + new - logp[k]:
                    walkers[k], logp[k] = proposal, new
                    accepted += 1
            yield walkers.copy(), accepted / count

    def fit(z, mu, sigma, steps, burn=20):
        rng = np.random.default_rng(42)
        density = functools.partial(log_posterior, z=z, mu=mu, sigma=sigma)
        start = np.array([70, 0.3, 0.1]) * (1 + 0.05 * rng.normal(size=(12, 3)))
        chain, acceptance = [], []
        for walkers, rate in itertools.islice(stretch_moves(density, start, rng), steps):
            chain.append(walkers)
            acceptance.append(rate)
        flat = np.array(chain)[burn:].reshape(-1, 3)
        low, mid, high = np.quantile(flat, [0.16, 0.5, 0.84], axis=0)
        names = ["H0", "Om", "scatter"]
        summary = [f"{n} = {m:.2f} +/- {e:.2f}" for n, m, e in zip(names, mid, (high - low) / 2)]
        return summary, np.cov(flat, rowvar=False), np.mean(acceptance)

    rng = np.random.default_rng(24)
    z, sigma = np.sort(rng.uniform(0.02, 1.3, 80)), rng.uniform(0.08, 0.2, 80)
    return fit, (z, distance_modulus(z, 71, 0.29) + rng.normal(0, 1.3 * sigma), sigma, 70)


def transport_traffic_equilibrium():
    """Frank-Wolfe assignment of trips to a congested road network."""

    class Network:
        def __init__(self, tail, head, free_time, capacity):
            self.tail, self.head, self.free_time, self.capacity = tail, head, free_time, capacity
            self.size = int(max(tail.max(), head.max())) + 1
            self.leaving = [np.flatnonzero(tail == node) for node in range(self.size)]

        def travel_time(self, flow):
            return self.free_time * (1 + 0.15 * (flow / self.capacity) ** 4)

        def shortest_tree(self, origin, cost):
            distance, via = np.full(self.size, np.inf), np.full(self.size, -1)
            settled = np.zeros(self.size, bool)
            distance[origin] = 0
            while not settled.all():
                node = np.where(settled, np.inf, distance).argmin()
                settled[node] = True
                for link in self.leaving[node]:
                    if distance[node] + cost[link] < distance[self.head[link]]:
                        distance[self.head[link]] = distance[node] + cost[link]
                        via[self.head[link]] = link
            return via

    def all_or_nothing(net, cost, zones, trips):
        flow = np.zeros(len(cost))
        for origin, row in zip(zones, trips):
            via = net.shortest_tree(origin, cost)
            for node, volume in zip(zones, row):
                while node != origin:
                    flow[via[node]] += volume
                    node = net.tail[via[node]]
        return flow

    def assign(net, zones, trips, target_gap=1e-2):
        flow, gaps = all_or_nothing(net, net.free_time, zones, trips), []
        for k in range(2, 40):
            cost = net.travel_time(flow)
            direction = all_or_nothing(net, cost, zones, trips) - flow
            gaps.append(-(cost @ direction) / (cost @ flow))
            if gaps[-1] < target_gap:
                break
            flow += 2 / (k + 1) * direction
        jammed = np.argsort(flow / net.capacity)[::-1][:3]
        return flow, gaps, [(int(net.tail[k]), int(net.head[k])) for k in jammed]

    rng = np.random.default_rng(25)
    ids = np.arange(25).reshape(5, 5)
    a, b = np.r_[ids[:, :-1].ravel(), ids[:-1].ravel()], np.r_[ids[:, 1:].ravel(), ids[1:].ravel()]
    net = Network(np.r_[a, b], np.r_[b, a], rng.uniform(2, 5, 80), rng.uniform(200, 400, 80))
    return assign, (net, [0, 4, 12, 20, 24], rng.uniform(80, 240, (5, 5)))


def grad_optics_coating_merit():
    """Merit of an anti-reflection stack over wavelength, angle and polarisation."""
    cauchy = {
        "MgF2": (1.37, 0.004),
        "TiO2": (2.2, 0.05),
        "SiO2": (1.45, 0.0036),
        "BK7": (1.5, 0.004),
    }

    def index(material, wavelength):
        a, b = cauchy[material]
        return a + b / wavelength**2 - (2e-3j if material == "TiO2" else 0j)

    def tilted(n, angle, polarisation):
        cosine = np.sqrt(1 - (np.sin(angle) / n) ** 2)
        match polarisation:
            case "s":
                return n * cosine, cosine
            case "p":
                return n / cosine, cosine
        raise ValueError(f"unknown polarisation {polarisation!r}")

    def layer_matrix(material, thickness, wavelength, angle, polarisation):
        n = index(material, wavelength)
        eta, cosine = tilted(n, angle, polarisation)
        phase = 2 * np.pi * n * thickness * cosine / wavelength
        M = np.empty((len(wavelength), 2, 2), dtype=np.complex128)
        M[:, 0, 0] = M[:, 1, 1] = np.cos(phase)
        M[:, 0, 1], M[:, 1, 0] = 1j * np.sin(phase) / eta, 1j * eta * np.sin(phase)
        return M

    def reflectance(stack, wavelength, angle, polarisation):
        layers = (layer_matrix(m, d, wavelength, angle, polarisation) for m, d in stack)
        M = functools.reduce(np.matmul, layers)
        air, _ = tilted(1.0, angle, polarisation)
        glass, _ = tilted(index("BK7", wavelength), angle, polarisation)
        B, C = np.moveaxis(M[..., 0] + M[..., 1] * glass[:, None], -1, 0)
        return np.abs((air * B - C) / (air * B + C)) ** 2

    def merit(thickness, materials, wavelength, angles):
        stack = list(zip(materials, thickness))
        eye = np.exp(-0.5 * ((wavelength - 0.555) / 0.08) ** 2)
        scores = []
        for angle, polarisation in itertools.product(np.deg2rad(angles), "sp"):
            R = reflectance(stack, wavelength, angle, polarisation)
            scores.append(np.trapezoid(R * eye, wavelength) / np.trapezoid(eye, wavelength))
        too_thin = np.clip(0.02 - thickness, 0, None)
        return 100 * np.sqrt(np.mean(np.square(scores))) + 1e3 * too_thin @ too_thin

    thickness = np.array([0.095, 0.03, 0.015, 0.07, 0.035, 0.014, 0.18])
    materials = ["MgF2"] + ["TiO2", "SiO2"] * 3
    return merit, (thickness, materials, np.linspace(0.4, 0.75, 200), np.arange(0.0, 50, 2.5))


def grad_pharmacokinetics_dosing_fit():
    """Likelihood of blood samples under a two-compartment model with saturable clearance."""

    def derivative(amounts, p):
        gut, central, tissue = amounts
        level = central / p.volume
        exchange = p.flow * (level - tissue / p.tissue_volume)
        cleared = p.vmax * level / (p.km + level)
        return np.array([-p.ka * gut, p.ka * gut - cleared - exchange, exchange])

    def advance(amounts, hours, p, max_step=0.1):
        steps = max(1, int(np.ceil(hours / max_step)))
        h = hours / steps
        for _ in range(steps):
            middle = amounts + h / 2 * derivative(amounts, p)
            amounts = amounts + h * derivative(middle, p)
        return amounts

    def negative_loglik(log_theta, patients):
        ka, volume, tissue_volume, flow, vmax, km, noise = np.exp(log_theta)
        total = 0.0
        for patient in patients:
            size = patient["weight"] / 70
            p = SimpleNamespace(ka=ka, km=km, volume=volume * size, vmax=vmax * size**0.75)
            p.tissue_volume, p.flow = tissue_volume * size, flow * size**0.75
            amounts, clock = np.zeros(3), 0.0
            for time, kind, value in sorted(patient["records"]):
                amounts, clock = advance(amounts, time - clock, p), time
                if kind == "oral":
                    amounts[0] += value
                elif kind == "iv":
                    amounts[1] += value
                else:
                    predicted = amounts[1] / p.volume
                    sd = 0.05 + noise * predicted
                    if value < 0.5:
                        total -= np.log(
                            0.5 * (1 + erf((0.5 - predicted) / sd / math.sqrt(2))) + 1e-9
                        )
                    else:
                        total += 0.5 * ((value - predicted) / sd) ** 2 + np.log(sd)
        return total

    rng = np.random.default_rng(27)
    patients = []
    for k in range(6):
        records = [(12.0 * d, "iv" if k % 3 == 0 else "oral", 100.0) for d in range(3)]
        records += [(float(t), "level", float(rng.uniform(0.3, 3))) for t in rng.uniform(1, 44, 6)]
        patients.append({"weight": float(rng.uniform(50, 95)), "records": records})
    return negative_loglik, (np.log([1.1, 30, 45, 5, 20, 4, 0.4]), patients)


def grad_psychometrics_graded_response():
    """Marginal likelihood of questionnaire answers under Samejima's graded response model."""

    def unpack(vector, categories):
        items, offset = [], 0
        for k in categories:
            slope, first, *gaps = vector[offset : offset + k]
            cuts = first + np.concatenate([[0.0], np.cumsum(np.exp(gaps))])
            items.append((np.exp(slope), cuts))
            offset += k
        return items

    def category_probabilities(slope, cuts, ability):
        above = expit(slope * (ability[:, None] - cuts))
        edge = np.ones((len(ability), 1))
        return -np.diff(np.hstack([edge, above, 0 * edge]), axis=1)

    def deviance(vector, answers, categories, group, shifts, points=41):
        nodes, weights = np.polynomial.hermite_e.hermegauss(points)
        weights = weights / weights.sum()
        keep = np.abs(nodes) < 5
        nodes, weights = nodes[keep], weights[keep]
        items = unpack(vector, categories)
        total = 0.0
        for label, shift in shifts.items():
            rows = answers[group == label]
            patterns, counts = np.unique(rows, axis=0, return_counts=True)
            loglik = np.zeros((len(patterns), len(nodes)))
            for column, (slope, cuts) in zip(patterns.T, items):
                table = np.log(category_probabilities(slope, cuts, nodes + shift))
                answered = column >= 0
                loglik[answered] += table[:, column[answered]].T
            total += counts @ logsumexp(loglik, b=weights, axis=1)
        prior = sum(np.log(slope) ** 2 for slope, _ in items)
        return (-2 * total + prior) / len(answers)

    rng = np.random.default_rng(28)
    categories = [5, 5, 4, 3, 5, 4, 3, 5]
    ability = rng.normal(size=7000)
    noisy = [k / 2 + 0.8 * ability + rng.normal(0, 0.8, 7000) for k in categories]
    answers = np.stack([np.clip(x, 0, k - 1).astype(int) for x, k in zip(noisy, categories)], 1)
    answers[rng.random(answers.shape) < 0.04] = -1
    vector = rng.normal(-0.2, 0.3, sum(categories))
    return deviance, (vector, answers, categories, rng.integers(0, 2, 7000), {0: 0.0, 1: 0.3})


CASES = [
    quantum_chemistry_hartree_fock,
    neuroscience_spiking_network,
    queueing_call_centre_staffing,
    seismology_shot_gather,
    ecology_animal_movement_hmm,
    cosmology_supernova_mcmc,
    transport_traffic_equilibrium,
]

GRAD_CASES = [
    grad_optics_coating_merit,
    grad_pharmacokinetics_dosing_fit,
    grad_psychometrics_graded_response,
]
