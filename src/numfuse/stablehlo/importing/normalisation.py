"""Rules for batch normalisation."""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import arithmetic_dtype
from numfuse.ops import build
from numfuse.ops.build import add, cast, divide, multiply, subtract
from numfuse.stablehlo.importing.sizes import fit
from numfuse.stablehlo.importing.translation import OpContext, rule


class _Features:
    """Moves between an array and its statistics, which have an element for each feature."""

    def __init__(self, site: OpContext, x: Value) -> None:
        self.axis, self.epsilon = site["feature_index"], site["epsilon"]
        self.x = cast(x, arithmetic_dtype(x.dtype))
        self.others = [axis for axis in range(x.ndim) if axis != self.axis]

    def spread(self, statistic: Value) -> Value:
        statistic = fit(cast(statistic, self.x.dtype), (self.x.shape[self.axis],))
        return build.broadcast(statistic, self.x.shape, [self.axis])

    def total(self, array: Value) -> Value:
        return build.reduce("add", array, self.others)

    def mean(self, array: Value) -> Value:
        return divide(self.total(array), dims.product(array.shape[axis] for axis in self.others))

    def scaled(self, array: Value, variance: Value) -> Value:
        deviation = build.apply("sqrt", add(cast(variance, self.x.dtype), self.epsilon))
        return divide(array, self.spread(deviation))

    def standard(self, mean: Value, variance: Value) -> Value:
        return self.scaled(subtract(self.x, self.spread(mean)), variance)


@rule("batch_norm_inference")
def _inference(site: OpContext, x: Value, scale: Value, offset: Value, *statistics: Value) -> Value:
    features = _Features(site, x)
    stretched = multiply(features.standard(*statistics), features.spread(scale))
    return cast(add(stretched, features.spread(offset)), x.dtype)


@rule("batch_norm_training")
def _training(site: OpContext, x: Value, scale: Value, offset: Value) -> list[Value]:
    features = _Features(site, x)
    mean = features.mean(features.x)
    centred = subtract(features.x, features.spread(mean))
    statistics = [mean, features.mean(multiply(centred, centred))]
    result = _inference(site, x, scale, offset, *statistics)
    return [result, *(cast(statistic, x.dtype) for statistic in statistics)]


@rule("batch_norm_grad")
def _gradient(
    site: OpContext, x: Value, scale: Value, mean: Value, variance: Value, cotangent: Value
) -> list[Value]:
    features = _Features(site, x)
    cotangent = fit(cast(cotangent, features.x.dtype), x.shape)
    standard = features.standard(mean, variance)
    along = multiply(cotangent, standard)
    rest = subtract(cotangent, features.spread(features.mean(cotangent)))
    rest = subtract(rest, multiply(standard, features.spread(features.mean(along))))
    moved = features.scaled(multiply(rest, features.spread(scale)), variance)
    return [cast(each, x.dtype) for each in (moved, *map(features.total, (along, cotangent)))]
