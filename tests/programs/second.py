"""Model-written programs from ten fields. Each case returns ``(f, args)`` with fresh arguments."""

import logging
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import expit, gammaln

log = logging.getLogger(__name__)


def astrodynamics_ground_station_passes():
    """Propagate a constellation with J2 drift and list its passes over a ground station."""
    mu, radius, j2, spin = 398600.4418, 6378.137, 1.08263e-3, 7.2921159e-5

    def rotation(axis, angle):
        c, s = np.cos(angle), np.sin(angle)
        if axis == "x":
            return np.array([[1, 0, 0], [0, c, -s], [0, s, c]])
        return np.array([[c, -s, 0], [s, c, 0], [0, 0, 1]])

    def solve_kepler(mean, e, tol=1e-12):
        anomaly = mean if e < 0.8 else math.pi
        for _ in range(50):
            step = (anomaly - e * math.sin(anomaly) - mean) / (1 - e * math.cos(anomaly))
            anomaly -= step
            if abs(step) < tol:
                return anomaly
        raise RuntimeError(f"Kepler's equation did not converge for e={e:.3f}")

    def position(elements, t):
        a, e, inc, node, perigee, mean = elements
        n = math.sqrt(mu / a**3)
        drift = 1.5 * n * j2 * (radius / (a * (1 - e**2))) ** 2
        node = node - drift * math.cos(inc) * t
        perigee = perigee + drift * (2 - 2.5 * math.sin(inc) ** 2) * t
        anomaly = solve_kepler((mean + n * t) % (2 * math.pi), e)
        plane = a * np.array([np.cos(anomaly) - e, np.sqrt(1 - e**2) * np.sin(anomaly), 0.0])
        return rotation("z", node - spin * t) @ rotation("x", inc) @ rotation("z", perigee) @ plane

    def find_passes(constellation, station, duration, step=60.0, mask=5.0):
        lat, lon = np.radians(station)
        up = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
        passes = []
        for number, elements in enumerate(constellation):
            rise, peak = None, 0.0
            for t in np.arange(0, duration, step):
                sight = position(elements, t) - radius * up
                elevation = np.degrees(np.arcsin(sight @ up / np.linalg.norm(sight)))
                if elevation > mask:
                    if rise is None:
                        rise, peak = t, elevation
                    peak = max(peak, elevation)
                elif rise is not None:
                    passes.append({"satellite": number, "rise": rise, "set": t, "peak": peak})
                    rise = None
        passes.sort(key=lambda p: p["rise"])
        return passes, sum(p["set"] - p["rise"] for p in passes) / duration

    constellation = np.array(
        [[7400 + 90 * k, 0.01 + 0.02 * k, 1.0 + 0.1 * k, 0.5 * k, 0.3, 1.1 * k] for k in range(4)]
    )
    return find_passes, (constellation, np.array([48.1, 11.3]), 36000.0)


def bioinformatics_local_alignment():
    """Smith-Waterman with affine gaps: map reads to a reference and pile up the coverage."""

    class Hit(NamedTuple):
        score: float
        start: int
        end: int
        identity: float

    def align(read, reference, scores, gap_open, gap_extend):
        n, m = len(read), len(reference)
        H = np.zeros((n + 1, m + 1))
        E = np.full((n + 1, m + 1), -np.inf)
        F = E.copy()
        move = np.zeros((n + 1, m + 1), dtype=np.int8)
        for i in range(1, n + 1):
            for j in range(1, m + 1):
                E[i, j] = max(H[i, j - 1] - gap_open, E[i, j - 1] - gap_extend)
                F[i, j] = max(H[i - 1, j] - gap_open, F[i - 1, j] - gap_extend)
                diagonal = H[i - 1, j - 1] + scores[read[i - 1], reference[j - 1]]
                options = (0.0, diagonal, E[i, j], F[i, j])
                H[i, j] = max(options)
                move[i, j] = options.index(H[i, j])
        i, j = np.unravel_index(H.argmax(), H.shape)
        score, end, same, length = H[i, j], int(j), 0, 0
        while move[i, j] != 0:
            if move[i, j] == 1:
                i, j = i - 1, j - 1
                same += int(read[i] == reference[j])
            elif move[i, j] == 2:
                j -= 1
            else:
                i -= 1
            length += 1
        return Hit(float(score), int(j), end, same / max(length, 1))

    def map_reads(reads, reference, scores, min_score=25):
        coverage = np.zeros(len(reference), dtype=int)
        hits, unmapped = [], 0
        for read in reads:
            strands = (read, 3 - read[::-1])
            best = max((align(s, reference, scores, 5, 1) for s in strands), key=lambda h: h.score)
            if best.score < min_score:
                unmapped += 1
                continue
            coverage[best.start : best.end] += 1
            hits.append(best)
        return hits, coverage, unmapped

    rng = np.random.default_rng(11)
    reference = rng.integers(0, 4, 120)
    reads = [reference[s : s + 24].copy() for s in (5, 20, 70)] + [rng.integers(0, 4, 24)]
    reads[0][7] ^= 1
    reads[1] = 3 - np.delete(reads[1], 11)[::-1]
    return map_reads, (reads, reference, 5 * np.eye(4) - 3)


def power_grid_contingency_screening():
    """Newton-Raphson load flow, repeated with each line of the grid taken out in turn."""

    class Diverged(Exception):
        pass

    def admittance(n, ends, impedance):
        Y = np.zeros((n, n), dtype=complex)
        for (a, b), z in zip(ends, impedance):
            Y[a, a] += 1 / z + 0.01j
            Y[b, b] += 1 / z + 0.01j
            Y[a, b] -= 1 / z
            Y[b, a] -= 1 / z
        return Y

    def load_flow(Y, injection, kind, tol=1e-8, max_iter=8):
        pq, free = np.flatnonzero(kind == 2), np.flatnonzero(kind != 0)
        vm, va = np.where(kind == 2, 1.0, 1.02), np.zeros(len(kind))
        for iteration in range(max_iter):
            V = vm * np.exp(1j * va)
            current = Y @ V
            mismatch = V * current.conj() - injection
            residual = np.r_[mismatch[free].real, mismatch[pq].imag]
            if np.linalg.norm(residual, np.inf) < tol:
                return V, iteration
            d_va = 1j * np.diag(V) @ np.conj(np.diag(current) - Y @ np.diag(V))
            d_vm = np.diag(V) @ np.conj(Y @ np.diag(V / vm)) + np.diag(current.conj() * V / vm)
            top = np.hstack([d_va[np.ix_(free, free)].real, d_vm[np.ix_(free, pq)].real])
            bottom = np.hstack([d_va[np.ix_(pq, free)].imag, d_vm[np.ix_(pq, pq)].imag])
            dx = np.linalg.solve(np.vstack([top, bottom]), -residual)
            va[free] += dx[: len(free)]
            vm[pq] += dx[len(free) :]
        raise Diverged(f"no solution after {max_iter} iterations")

    def screen(grid):
        n, ends = len(grid["kind"]), grid["ends"]
        z = grid["r"] + 1j * grid["x"]
        injection = grid["p"] + 1j * grid["q"]
        report, failed = {}, []
        for out in range(len(ends)):
            live = np.arange(len(ends)) != out
            try:
                V, steps = load_flow(admittance(n, ends[live], z[live]), injection, grid["kind"])
            except (Diverged, np.linalg.LinAlgError) as error:
                log.info("outage of line %d: %s", out, error)
                failed.append(out)
                continue
            flow = np.abs((V[ends[live, 0]] - V[ends[live, 1]]) / z[live])
            report[out] = {"v_min": np.abs(V).min(), "loading": flow.max(), "steps": steps}
        worst = min(report, key=lambda line: report[line]["v_min"])
        return report, failed, worst

    rng = np.random.default_rng(12)
    n = 30
    ends = [(k, (k + 1) % n) for k in range(n)] + [(k, k + 9) for k in range(0, 21, 2)] + [(4, n)]
    kind = np.full(n + 1, 2)
    kind[0], kind[6::7] = 0, 1
    grid = {
        "ends": np.array(ends),
        "kind": kind,
        "r": rng.uniform(0.01, 0.03, len(ends)),
        "x": rng.uniform(0.06, 0.15, len(ends)),
        "p": np.where(kind == 1, 0.5, -rng.uniform(0.05, 0.15, n + 1)),
        "q": -rng.uniform(0.01, 0.06, n + 1),
    }
    return screen, (grid,)


def structural_truss_sizing():
    """Fully stressed design of a plane truss under two load cases."""

    @dataclass
    class Truss:
        nodes: np.ndarray
        bars: np.ndarray
        areas: np.ndarray
        fixed: list
        modulus: float = 210e3
        history: list = field(default_factory=list)

        def geometry(self):
            span = self.nodes[self.bars[:, 1]] - self.nodes[self.bars[:, 0]]
            length = np.hypot(*span.T)
            return length, span / length[:, None]

        def stiffness(self):
            K = np.zeros((self.nodes.size, self.nodes.size))
            for (a, b), area, length, (c, s) in zip(self.bars, self.areas, *self.geometry()):
                dofs = [2 * a, 2 * a + 1, 2 * b, 2 * b + 1]
                t = np.array([-c, -s, c, s])
                K[np.ix_(dofs, dofs)] += self.modulus * area / length * np.outer(t, t)
            return K

        def stresses(self, loads):
            free = np.setdiff1d(np.arange(self.nodes.size), self.fixed)
            u = np.zeros_like(loads)
            u[free] = np.linalg.solve(self.stiffness()[free][:, free], loads[free])
            u = u.reshape(len(self.nodes), 2, -1)
            length, direction = self.geometry()
            stretch = np.einsum("bd,bdc->bc", direction, u[self.bars[:, 1]] - u[self.bars[:, 0]])
            return self.modulus * stretch / length[:, None]

    def size_members(truss, loads, tension=235.0, compression=140.0, min_area=50.0):
        for _ in range(60):
            stress = truss.stresses(loads)
            usage = np.where(stress > 0, stress / tension, -stress / compression).max(axis=1)
            resized = np.clip(truss.areas * usage**0.8, min_area, None)
            change = np.max(np.abs(resized / truss.areas - 1))
            truss.areas = resized
            truss.history.append(7.85e-6 * float(resized @ truss.geometry()[0]))
            if change < 5e-3:
                break
        else:
            log.info("sizing stopped before it converged")
        return {"mass": truss.history[-1], "at_minimum": int((resized == min_area).sum())}

    bays = 10
    nodes = np.array([(1000.0 * i, 1100.0 * j) for i in range(bays + 1) for j in (0, 1)])
    pattern = [(0, 2), (1, 3), (0, 3), (1, 2), (2, 3)]
    bars = np.array([(0, 1)] + [(2 * i + a, 2 * i + b) for i in range(bays) for a, b in pattern])
    loads = np.zeros((nodes.size, 2))
    loads[5:-4:4, 0], loads[13, 1], loads[2, 1] = -2e4, -9e4, 3e4
    truss = Truss(nodes, bars, np.full(len(bars), 1000.0), [0, 1, 4 * bays + 1])
    return size_members, (truss, loads)


def audio_pitch_and_timbre():
    """Frame a recording, and describe each voiced frame by pitch, LPC and cepstrum."""

    def frames(signal, size, hop):
        for start in range(0, len(signal) - size + 1, hop):
            yield signal[start : start + size]

    def mel_filters(count, size, rate):
        mel = np.linspace(0, 2595 * np.log10(1 + rate / 1400), count + 2)
        edges = 700 * (10 ** (mel / 2595) - 1)
        hz = np.fft.rfftfreq(size, 1 / rate)
        return np.array([np.interp(hz, edges[k : k + 3], [0, 1, 0]) for k in range(count)])

    def levinson(r, order):
        a, error = np.array([1.0]), r[0]
        for k in range(1, order + 1):
            reflection = -np.dot(a, r[k:0:-1]) / error
            a = np.append(a, 0.0)
            a = a + reflection * a[::-1]
            error *= 1 - reflection**2
        return a, error

    def analyse(signal, rate, size=512, hop=128, silence_db=-30):
        signal = signal / np.abs(signal).max()
        window, bank = np.hamming(size), mel_filters(20, size, rate)
        dct = np.cos(np.pi / 20 * np.outer(np.arange(12), np.arange(20) + 0.5))
        features = defaultdict(list)
        low, high = rate // 400, rate // 80
        for index, frame in enumerate(frames(signal, size, hop)):
            if 10 * np.log10(np.mean(frame**2) + 1e-12) < silence_db:
                continue
            frame = frame * window
            r = np.correlate(frame, frame, mode="full")[size - 1 :]
            lag = low + np.argmax(r[low:high])
            left, mid, right = r[lag - 1 : lag + 2]
            features["time"].append(index * hop / rate)
            features["pitch"].append(rate / (lag + 0.5 * (left - right) / (left - 2 * mid + right)))
            features["lpc"].append(levinson(r, 8)[0])
            features["mfcc"].append(dct @ np.log(bank @ np.abs(np.fft.rfft(frame)) ** 2))
        result = {name: np.asarray(rows) for name, rows in features.items()}
        result["mfcc"] -= result["mfcc"].mean(axis=0)
        result["delta"] = np.gradient(result["mfcc"], axis=0)
        return result, np.median(result["pitch"])

    rng = np.random.default_rng(13)
    t = np.arange(48000) / 8000
    phase = 2 * np.pi * np.cumsum(160 + 30 * np.sin(2 * t)) / 8000
    voice = sum(np.sin(k * phase) / k for k in range(1, 7)) * (np.sin(5 * t) > -0.5)
    return analyse, (voice + rng.normal(0, 0.02, t.size), 8000)


def reinforcement_learning_cliff_walk():
    """Tabular Q-learning with a decaying exploration rate on a slippery grid."""

    class CliffWalk:
        moves = ((-1, 0), (0, 1), (1, 0), (0, -1))

        def __init__(self, rewards, seed):
            self.rewards = rewards
            self.rng = np.random.default_rng(seed)
            self.reset()

        def reset(self):
            self.row, self.col = len(self.rewards) - 1, 0
            return self.row, self.col

        def step(self, action):
            if self.rng.random() < 0.05:
                action = self.rng.integers(4)
            rows, cols = self.rewards.shape
            dr, dc = self.moves[action]
            self.row = min(max(self.row + dr, 0), rows - 1)
            self.col = min(max(self.col + dc, 0), cols - 1)
            done = self.row == rows - 1 and self.col > 0
            return (self.row, self.col), self.rewards[self.row, self.col], done

    def train(env, episodes, alpha=0.3, gamma=0.95, seed=0):
        rng = np.random.default_rng(seed)
        Q = rng.uniform(0, 0.01, (*env.rewards.shape, 4))
        epsilon, returns = 1.0, []
        for episode in range(episodes):
            state, total, done, steps = env.reset(), 0.0, False, 0
            while not done and steps < 100:
                action = rng.integers(4) if rng.random() < epsilon else np.argmax(Q[state])
                following, reward, done = env.step(action)
                target = reward + (0.0 if done else gamma * Q[following].max())
                Q[state][action] += alpha * (target - Q[state][action])
                state, total, steps = following, total + reward, steps + 1
            returns.append(total)
            epsilon = max(0.02, epsilon * 0.985)
            if episode % 100 == 0:
                log.debug("episode %d: return %.1f", episode, total)
            if len(returns) >= 30 and np.mean(returns[-30:]) > 5:
                break
        return Q.argmax(axis=-1), Q.max(axis=-1), np.convolve(returns, np.ones(10) / 10, "valid")

    rewards = -np.random.default_rng(14).uniform(0.5, 1.0, (5, 10))
    rewards[-1, 1:], rewards[-1, -1] = -30.0, 20.0
    return train, (CliffWalk(rewards, seed=5), 500)


def text_mining_topic_model():
    """TF-IDF, then non-negative matrix factorisation, then the top words of each topic."""
    stop_words = {"the", "of", "and", "a"}

    def tokens(text):
        return [word for word in text.lower().split() if word not in stop_words]

    def tf_idf(documents, min_count=2):
        counts = [Counter(tokens(text)) for text in documents]
        seen_in = Counter(word for count in counts for word in count)
        vocabulary = sorted(word for word, n in seen_in.items() if n >= min_count)
        column = {word: k for k, word in enumerate(vocabulary)}
        X = np.zeros((len(documents), len(vocabulary)))
        for row, count in enumerate(counts):
            for word, n in count.items():
                if word in column:
                    X[row, column[word]] = 1 + math.log(n)
        X *= np.log(len(X) / np.count_nonzero(X, axis=0)) + 1
        return X / np.linalg.norm(X, axis=1, keepdims=True), vocabulary

    def factorise(X, rank, rng, tol=1e-9):
        W, H = rng.random((len(X), rank)) + 0.1, rng.random((rank, X.shape[1])) + 0.1
        losses = [np.linalg.norm(X - W @ H, "fro")]
        while len(losses) < 600:
            H *= (W.T @ X + 1e-6) / (W.T @ W @ H + 1e-6)
            W *= (X @ H.T + 1e-6) / (W @ H @ H.T + 1e-6)
            losses.append(np.linalg.norm(X - W @ H, "fro"))
            if abs(losses[-2] - losses[-1]) < tol * losses[0]:
                break
        return W, H, losses

    def topics(documents, weights, rank, top=4):
        X, vocabulary = tf_idf(documents)
        W, H, losses = factorise(X * weights[:, None], rank, np.random.default_rng(0))
        labels = [" ".join(vocabulary[k] for k in np.argsort(-row)[:top]) for row in H]
        sizes = np.bincount(W.argmax(axis=1), minlength=rank)
        return dict(zip(labels, sizes.tolist())), W / W.sum(axis=1, keepdims=True), losses[-1]

    rng = np.random.default_rng(15)
    themes = [
        "river flood rain basin dam delta silt bank the of",
        "bank loan rate bond credit debt yield fund the and",
        "gene cell protein enzyme virus tissue yield culture a of",
        "star orbit comet galaxy planet dust cell lens the a",
    ]
    documents = [" ".join(rng.choice(themes[k % 4].split(), 14)) for k in range(240)]
    return topics, (documents, rng.uniform(0.8, 1.2, 240), 6)


def grad_hydrology_runoff_calibration():
    """Kling-Gupta loss of a snow, soil and groundwater bucket model of a catchment."""
    bounds = {
        "melt": (1.0, 6.0),
        "capacity": (50.0, 400.0),
        "shape": (1.0, 4.0),
        "fast": (0.05, 0.5),
        "slow": (0.005, 0.05),
        "percolation": (0.2, 3.0),
        "lag": (0.5, 3.0),
    }

    def simulate(p, forcing):
        snow, soil, upper, lower = 0.0, 0.5 * p["capacity"], 0.0, 20.0
        flow = np.zeros(len(forcing))
        for day, (rain, temperature, demand) in enumerate(forcing):
            if temperature < 0:
                snow += rain
                water = 0.0
            else:
                melt = min(snow, p["melt"] * temperature)
                snow -= melt
                water = rain + melt
            recharge = water * (soil / p["capacity"]) ** p["shape"]
            soil += water - recharge
            soil -= demand * min(1.0, soil / (0.7 * p["capacity"]))
            seepage = min(upper + recharge, p["percolation"])
            upper, lower = upper + recharge - seepage, lower + seepage
            quick, base = p["fast"] * upper, p["slow"] * lower
            upper, lower = upper - quick, lower - base
            flow[day] = quick + base
        days = np.arange(1, 11)
        unit = np.exp((p["lag"] - 1) * np.log(days) - days - gammaln(p["lag"]))
        return np.convolve(flow, unit / unit.sum())[: len(flow)]

    def loss(raw, forcing, observed, warm_up=90):
        p = {name: lo + (hi - lo) * expit(r) for (name, (lo, hi)), r in zip(bounds.items(), raw)}
        sim, obs = simulate(p, forcing)[warm_up:], observed[warm_up:]
        gauged = np.isfinite(obs)
        sim, obs = sim[gauged], obs[gauged]
        r = np.corrcoef(sim, obs)[0, 1]
        terms = [r, sim.std() / obs.std(), sim.mean() / obs.mean()]
        return np.sqrt(sum((term - 1) ** 2 for term in terms))

    rng = np.random.default_rng(16)
    n = 10950
    season = np.sin(2 * np.pi * np.arange(n) / 365)
    rain = rng.exponential(7, n) * (rng.random(n) < 0.4)
    forcing = np.column_stack([rain, 6 + 10 * season + rng.normal(0, 3, n), 1.5 + 1.2 * season])
    observed = 0.4 + 0.5 * np.convolve(rain, 0.2 * 0.8 ** np.arange(20))[:n]
    observed[rng.random(n) < 0.05] = np.nan
    return loss, (rng.normal(0, 0.5, 7), forcing, observed)


def grad_survival_cox_likelihood():
    """Stratified Cox partial likelihood with Efron's correction for tied event times."""

    class CoxModel:
        def __init__(self, covariates, time, event, stratum, ridge=0.1):
            self.X = (covariates - covariates.mean(0)) / covariates.std(0, ddof=1)
            self.time, self.event, self.stratum = time, event.astype(bool), stratum
            self.ridge = ridge

        def strata(self):
            for level in np.unique(self.stratum):
                rows = np.where(self.stratum == level)[0]
                yield rows[np.argsort(self.time[rows], kind="stable")]

        def stratum_loglik(self, eta, time, event):
            eta = eta - eta.max()
            risk = np.exp(eta)
            at_risk = np.cumsum(risk[::-1])[::-1]
            total = eta[event].sum()
            for t, deaths in zip(*np.unique(time[event], return_counts=True)):
                first = np.searchsorted(time, t)
                tied = risk[(time == t) & event].sum()
                total -= np.log(at_risk[first] - np.arange(deaths) / deaths * tied).sum()
            return total

        def loglik(self, beta):
            if beta.shape != (self.X.shape[1],):
                raise ValueError(f"expected {self.X.shape[1]} coefficients, got {beta.shape}")
            eta = self.X.dot(beta)
            parts = [
                self.stratum_loglik(eta[rows], self.time[rows], self.event[rows])
                for rows in self.strata()
            ]
            return np.sum(parts) - 0.5 * self.ridge * beta.dot(beta)

    def objective(beta, trial):
        model = CoxModel(trial["covariates"], trial["days"], trial["died"], trial["site"])
        return -model.loglik(beta) / model.event.sum()

    rng = np.random.default_rng(17)
    n = 8000
    covariates = rng.normal(size=(n, 6))
    death = rng.exponential(300 * np.exp(-0.4 * covariates[:, 0] + 0.2 * covariates[:, 1]))
    dropout = rng.uniform(100, 900, n)
    trial = {
        "covariates": covariates,
        "days": np.ceil(np.minimum(death, dropout)).astype(int),
        "died": (death <= dropout).astype(int),
        "site": rng.integers(0, 5, n),
    }
    return objective, (rng.normal(0, 0.2, 6), trial)


def grad_robot_arm_trajectory_cost():
    """Cost of a joint-space path for a six-axis arm: reach, smoothness and clearance."""

    class Pose:
        def __init__(self, matrix=None):
            self.matrix = np.eye(4) if matrix is None else matrix

        def __matmul__(self, other):
            return Pose(self.matrix @ other.matrix)

        @property
        def origin(self):
            return self.matrix[:3, 3]

        @classmethod
        def from_dh(cls, theta, d, a, alpha):
            ct, st, ca, sa = np.cos(theta), np.sin(theta), np.cos(alpha), np.sin(alpha)
            rows = [[ct, -st * ca, st * sa, a * ct], [st, ct * ca, -ct * sa, a * st]]
            return cls(np.array([*rows, [0, sa, ca, d], [0, 0, 0, 1]]))

    def link_poses(q, table):
        poses = [Pose()]
        for angle, row in zip(q, table):
            poses.append(poses[-1] @ Pose.from_dh(angle, *row))
        return poses[1:]

    def cost(waypoints, table, goal, obstacles, samples=50):
        s = np.linspace(0, 1, samples, endpoint=False)[:, None]
        blend = 3 * s**2 - 2 * s**3
        path = np.concatenate([a + blend * (b - a) for a, b in zip(waypoints, waypoints[1:])])
        terms = {"smooth": 50 * np.square(np.diff(path, n=2, axis=0)).sum(), "clear": 0.0}
        for q in path:
            for pose in link_poses(q, table)[2:]:
                for centre, size in obstacles:
                    gap = np.linalg.norm(pose.origin - centre) - size
                    if gap < 0.15:
                        terms["clear"] += (0.15 - gap) ** 2
        tool = link_poses(waypoints[-1], table)[-1]
        terms["reach"] = 10 * np.sum((tool.origin - goal) ** 2)
        terms["level"] = np.sum(np.cross(tool.matrix[:3, 2], [0, 0, -1]) ** 2)
        terms["limits"] = np.sum(np.maximum(np.abs(waypoints) - 1.5, 0) ** 2)
        return sum(terms.values())

    half = np.pi / 2
    table = np.array(
        [
            [0.09, 0, half],
            [0, -0.43, 0],
            [0, -0.39, 0],
            [0.11, 0, half],
            [0.09, 0, -half],
            [0.08, 0, 0],
        ]
    )
    waypoints = np.cumsum(np.random.default_rng(18).normal(0, 0.4, (10, 6)), axis=0)
    obstacles = [(np.array([-0.6, -0.2, 0.2]), 0.2), (np.array([-0.3, 0.4, -0.2]), 0.25)]
    return cost, (waypoints, table, np.array([0.3, 0.4, 0.3]), obstacles)


CASES = [
    astrodynamics_ground_station_passes,
    bioinformatics_local_alignment,
    power_grid_contingency_screening,
    structural_truss_sizing,
    audio_pitch_and_timbre,
    reinforcement_learning_cliff_walk,
    text_mining_topic_model,
]

GRAD_CASES = [
    grad_hydrology_runoff_calibration,
    grad_survival_cox_likelihood,
    grad_robot_arm_trajectory_cost,
]
