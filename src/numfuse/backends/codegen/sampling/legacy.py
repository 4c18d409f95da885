"""The samplers of `np.random.RandomState` that NumPy does not export.

NumPy promises never to change their streams, so each formula here must keep its order of
operations. Each is a function of its own in the module, and they call one another.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from numfuse.backends.codegen.llvm.builder import F64, I64, Type, Value, define
from numfuse.backends.codegen.sampling.scalars import Outcome, Real
from numfuse.backends.codegen.sampling.sources import Twisted
from numfuse.ops.effects.draws import SCRATCH_WORDS


def _sampler(result: Type = F64) -> Callable[[Callable[..., None]], Callable[..., Any]]:
    """The method takes an `Outcome` first. Its callers do not, and get what it gives."""

    def decorate(body: Callable[..., None]) -> Callable[..., Any]:
        def wrap(code: Legacy, value: Value) -> Any:
            return code.real(value) if value.type == F64 else code.builder.wrap(value)

        @functools.wraps(body)
        def call(self: Legacy, *parameters: Any) -> Any:
            values = [one.value if isinstance(one, Real) else one for one in parameters]
            module, name = self.builder.module, f"legacy.{body.__name__}"
            if name not in module.globals:
                types = [I64, *(value.type for value in values)]
                builder = define(module, name, result, types, internal=True)
                address, *given = builder.arguments
                inner = Legacy(builder, self.imports).at(address)
                with inner.outcome() as outcome:
                    body(inner, outcome, *(wrap(inner, value) for value in given))
                builder.ret(outcome.value)
            return wrap(self, self.builder.call(module.globals[name], [self.address, *values]))

        return call

    return decorate


class Legacy(Twisted):
    @_sampler()
    def method_standard_normal(self, out: Outcome) -> None:
        """Marsaglia's polar method."""

        def make() -> tuple[Real, Real]:
            with self.outcome() as found, self.retrying():
                x, y = (2.0 * self.uniform() - 1.0 for _ in range(2))
                square = x * x + y * y
                found.give_if(self.builder.and_(square < 1, square > 0), square)
            factor = (-2.0 * square.log() / square).sqrt()
            return factor * y, factor * x

        out.give(self.paired(make))

    @_sampler()
    def method_standard_exponential(self, out: Outcome) -> None:
        out.give(-(1.0 - self.uniform()).log())

    @_sampler()
    def method_standard_gamma(self, out: Outcome, shape: Real) -> None:
        """Marsaglia and Tsang's method, from a shape of 1."""
        builder = self.builder
        with builder.if_then(shape.equals(1)):
            out.give(self.method_standard_exponential())
        out.give_if(shape.equals(0), self.real(0))
        with builder.if_then(shape < 1), self.retrying() as reject_if:
            share, slack = self.uniform(), self.method_standard_exponential()
            with builder.if_then(share <= 1.0 - shape):
                near = share ** (1.0 / shape)
                reject_if(builder.not_(near <= slack))
                out.give(near)
            excess = -((1.0 - share) / shape).log()
            far = (1.0 - shape + shape * excess) ** (1.0 / shape)
            out.give_if(far <= slack + excess, far)
        centre = shape - 1 / 3
        spread = 1.0 / (9.0 * centre).sqrt()
        with self.retrying() as reject_if:
            noise = self.method_standard_normal()
            reject_if((root := 1.0 + spread * noise) <= 0)
            cube, share, square = root * root * root, self.uniform(), noise * noise
            out.give_if(share < 1.0 - 0.0331 * square * square, centre * cube)
            limit = 0.5 * noise * noise + centre * (1.0 - cube + cube.log())
            out.give_if(share.log() < limit, centre * cube)

    @_sampler()
    def method_pareto(self, out: Outcome, a: Real) -> None:
        out.give((self.method_standard_exponential() / a).exp() - 1)

    @_sampler()
    def method_weibull(self, out: Outcome, a: Real) -> None:
        out.give_if(a.equals(0), self.real(0))
        out.give(self.method_standard_exponential() ** (1.0 / a))

    @_sampler()
    def method_power(self, out: Outcome, a: Real) -> None:
        out.give((1.0 - (-self.method_standard_exponential()).exp()) ** (1.0 / a))

    @_sampler()
    def method_rayleigh(self, out: Outcome, scale: Real) -> None:
        out.give(scale * (-2.0 * (-self.uniform()).map("log1p")).sqrt())

    @_sampler()
    def method_lognormal(self, out: Outcome, mean: Real, sigma: Real) -> None:
        out.give((mean + sigma * self.method_standard_normal()).exp())

    @_sampler()
    def method_chisquare(self, out: Outcome, df: Real) -> None:
        out.give(2.0 * self.method_standard_gamma(df / 2))

    @_sampler()
    def method_f(self, out: Outcome, above: Real, below: Real) -> None:
        top = self.method_chisquare(above) * below
        out.give(top / (self.method_chisquare(below) * above))

    def _poisson(self, rate: Real) -> Value:
        return self.call("random_poisson", I64, self.address, rate.value)

    @_sampler()
    def method_noncentral_chisquare(self, out: Outcome, df: Real, offset: Real) -> None:
        with self.builder.if_then(offset.equals(0)):
            out.give(self.method_chisquare(df))
        with self.builder.if_then(df > 1):
            rest = self.method_chisquare(df - 1)
            shifted = self.method_standard_normal() + offset.sqrt()
            out.give(rest + shifted * shifted)
        mixed = self.method_chisquare(df + self._poisson(offset / 2) * 2)
        out.give(self.choose(offset.is_nan(), math.nan, mixed))

    @_sampler()
    def method_noncentral_f(self, out: Outcome, above: Real, below: Real, offset: Real) -> None:
        top = self.method_noncentral_chisquare(above, offset) * below
        out.give(top / (self.method_chisquare(below) * above))

    @_sampler()
    def method_wald(self, out: Outcome, mean: Real, scale: Real) -> None:
        """Michael, Schucany and Haas's choice between two roots."""
        noise = self.method_standard_normal()
        square = mean * noise * noise
        root = mean + mean / (2 * scale) * (square - (4 * scale * square + square * square).sqrt())
        out.give(self.choose(self.uniform() <= mean / (mean + root), root, mean * mean / root))

    @_sampler()
    def method_standard_t(self, out: Outcome, df: Real) -> None:
        top = (df / 2).sqrt() * self.method_standard_normal()
        out.give(top / self.method_standard_gamma(df / 2).sqrt())

    @_sampler()
    def method_standard_cauchy(self, out: Outcome) -> None:
        out.give(self.method_standard_normal() / self.method_standard_normal())

    @_sampler()
    def method_beta(self, out: Outcome, a: Real, b: Real) -> None:
        """Jöhnk's method where both shapes are small, in logarithms if its powers underflow."""
        with self.builder.if_then(self.builder.and_(a <= 1, b <= 1)), self.retrying() as reject_if:
            u, v = self.uniform(), self.uniform()
            x, y = u ** (1.0 / a), v ** (1.0 / b)
            reject_if(self.builder.not_(x + y <= 1))
            out.give_if(x + y > 0, x / (x + y))
            x, y = u.log() / a, v.log() / b
            top = self.choose(x > y, x, y)
            out.give((x - top - ((x - top).exp() + (y - top).exp()).log()).exp())
        x = self.method_standard_gamma(a)
        out.give(x / (x + self.method_standard_gamma(b)))

    @_sampler()
    def method_vonmises(self, out: Outcome, mu: Real, kappa: Real) -> None:
        """Best and Fisher's method."""
        builder = self.builder
        out.give_if(kappa.is_nan(), self.real(math.nan))
        with builder.if_then(kappa < 1e-8):
            out.give(math.pi * (2 * self.uniform() - 1))
        tau = 1 + (1 + 4 * kappa * kappa).sqrt()
        rho = (tau - (2 * tau).sqrt()) / (2 * kappa)
        bound = self.choose(kappa < 1e-5, 1 / kappa + kappa, (1 + rho * rho) / (2 * rho))
        with self.outcome() as found, self.retrying():
            cosine = (math.pi * self.uniform()).map("cos")
            candidate = (1 + bound * cosine) / (bound + cosine)
            gap, share = kappa * (bound - candidate), self.uniform()
            found.give_if(gap * (2 - gap) - share >= 0, candidate)
            found.give_if((gap / share).log() + 1 - gap >= 0, candidate)
        size = self.real(found.value).map("acos")
        angle = self.choose(self.uniform() < 0.5, -size, size) + mu
        wrapped = (angle.map("fabs") + math.pi).map("fmod", math.tau) - math.pi
        out.give(self.choose(angle < 0, -wrapped, wrapped))

    @_sampler(I64)
    def method_negative_binomial(self, out: Outcome, n: Real, p: Real) -> None:
        out.give(self._poisson((1 - p) / p * self.method_standard_gamma(n)))

    @_sampler(I64)
    def method_geometric(self, out: Outcome, p: Real) -> None:
        with self.builder.if_then(p >= 1 / 3):
            out.give(self.call("random_geometric_search", I64, self.address, p.value))
        out.give(((-self.uniform()).map("log1p") / (1 - p).log()).map("ceil").whole())

    @_sampler(I64)
    def method_zipf(self, out: Outcome, a: Real) -> None:
        """Devroye's rejection method."""
        exponent = a - 1
        base = self.real(2) ** exponent
        with self.retrying() as reject_if:
            share, height = 1.0 - self.uniform(), self.uniform()
            rank = (share ** (-1.0 / exponent)).floor()
            reject_if(self.builder.or_(rank > 2.0**63, rank < 1))
            ratio = (1.0 + 1.0 / rank) ** exponent
            out.give_if(height * rank * (ratio - 1) / (base - 1) <= ratio / base, rank.whole())

    @_sampler(I64)
    def method_logseries(self, out: Outcome, p: Real) -> None:
        """Kemp's second accelerated method."""
        builder, rate = self.builder, (1 - p).log()
        with self.retrying() as reject_if:
            share = self.uniform()
            out.give_if(share >= p, I64(1))
            ratio = 1.0 - (rate * self.uniform()).exp()
            with builder.if_then(share <= ratio * ratio):
                count = (1 + share.log() / ratio.log()).floor().whole()
                reject_if(builder.or_(count < 1, share.equals(0)))
                out.give(count)
            out.give(builder.choose(share >= ratio, 1, 2))

    @_sampler(I64)
    def binomial(self, out: Outcome, n: Value, p: Real, scratch: Value) -> None:
        """By symmetry, only the rarer outcome is counted. `scratch` remembers its set-up."""
        builder = self.builder
        rare = self.choose(is_rare := p <= 0.5, p, 1 - p)
        with self.outcome() as count:
            with builder.if_then(rare * n <= 30):
                count.give(self._inverted_binomial(n, rare, scratch))
            given = (self.address, n, rare.value, scratch)
            count.give(self.call("random_binomial_btpe", I64, *given))
        out.give(builder.choose(is_rare, count.value, n - count.value))

    @_sampler(I64)
    def _inverted_binomial(self, out: Outcome, n: Value, p: Real, scratch: Value) -> None:
        builder, q, mean = self.builder, 1 - p, p * n
        known = builder.offset(scratch, SCRATCH_WORDS - 3, I64)  # Past what NumPy uses of it.
        is_same = builder.and_(
            builder.read(I64, known).equals(n), p.equals(builder.read(F64, known, 1))
        )
        with builder.if_then(builder.not_(is_same)):
            for at, value in enumerate((n, p.value, (q.log() * n).exp().value)):
                builder.write(value, known, at)
        reach = mean + 10.0 * (mean * q + 1).sqrt()
        most = self.choose(reach > n, n, reach).whole()
        with self.retrying() as reject_if:
            with builder.while_loop([0, builder.read(F64, known, 2), self.uniform().value]) as loop:
                count, mass, left = loop.values[0], *map(self.real, loop.values[1:])
                loop.require(left > mass)
                reject_if(count >= most)
                following = p * (n - count) * mass / (q * (count + 1))
                loop.carry(count + 1, following.value, (left - mass).value)
            out.give(count)

    @_sampler(I64)
    def method_hypergeometric(self, out: Outcome, good: Value, bad: Value, sample: Value) -> None:
        """A few items are taken one by one, and more by Stadlober's ratio of uniforms."""
        builder, total, fewer = self.builder, good + bad, self.builder.minimum(good, bad)
        with builder.if_then(sample <= 10):
            with builder.while_loop([0, self.real(fewer).value]) as loop:
                taken, left = loop.values[0], self.real(loop.values[1])
                loop.require(builder.and_(left > 0, taken < sample))
                loop.carry(
                    taken + 1, (left - (self.uniform() + left / (total - taken)).floor()).value
                )
            count = (self.real(fewer) - left).whole()
            out.give(builder.choose(good > bad, sample - count, count))
        size = builder.minimum(sample, total - sample)

        def weight(count: Value) -> Real:
            parts = (count, fewer - count, size - count, total - fewer - size + count)
            terms = (self.call("random_loggam", F64, self.real(one + 1).value) for one in parts)
            return functools.reduce(Real.__add__, map(self.real, terms))

        share = self.real(fewer) / total
        centre = share * size + 0.5
        spread = (self.real(total - size) * sample * share * (1 - share) / (total - 1) + 0.5).sqrt()
        width = 1.7155277699214135 * spread + 0.8989161620588988  # 2 sqrt(2/e), 3 - 2 sqrt(3/e).
        peak = weight((self.real(size + 1) * (fewer + 1) / (total + 2)).floor().whole())
        most, reach = self.real(builder.minimum(size, fewer)) + 1, (centre + 16 * spread).floor()
        with self.outcome() as found, self.retrying() as reject_if:
            height = self.uniform()
            place = centre + width * (self.uniform() - 0.5) / height
            reject_if(builder.or_(place < 0, builder.or_(place >= most, place >= reach)))
            count = place.floor().whole()
            level = peak - weight(count)
            found.give_if(height * (4 - height) - 3 <= level, count)
            reject_if(height * (height - level) >= 1)
            found.give_if(2 * height.log() <= level, count)
        count = builder.choose(good > bad, size - found.value, found.value)
        out.give(builder.choose(size < sample, good - count, count))
