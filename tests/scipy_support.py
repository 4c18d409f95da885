"""Writes the table in docs/scipy-support.md from the registry: `python tests/scipy_support.py`."""

import collections

import numpy_support

from numfuse.frontend.values import lowerings

PAGE = numpy_support.PAGE.with_name("scipy-support.md")
# What compiles from SciPy's own source without being named in a registry.
BY_OTHER_MEANS = {
    "scipy.special": "comb factorial ivp jvp kvp lambertw multigammaln perm polygamma sinc softplus"
    " spherical_in spherical_jn spherical_kn spherical_yn yvp zeta",
    "scipy.stats": "bernoulli beta binom cauchy chi chi2 expon f gamma genextreme genpareto geom"
    " gumbel_l gumbel_r halfcauchy halfnorm invgamma laplace logistic lognorm loguniform lomax"
    " maxwell multivariate_normal nbinom norm pareto poisson randint rayleigh t triang truncnorm"
    " uniform weibull_min",
    "scipy.integrate": "cumulative_simpson cumulative_trapezoid simpson trapezoid",
}


def groups():
    found = collections.defaultdict(set)
    for module, path in numpy_support.optional_names():
        if module.startswith("scipy.") and "._" not in f"{module}.{path}".replace(".__", "."):
            found[f"`{module}`"].add(path)
    for module, names in BY_OTHER_MEANS.items():
        found[f"`{module}`"].update(names.split())
    for module in {home.partition("._")[0] for home in lowerings.UFUNCS}:
        found[f"`{module}`, besides its real ufuncs"] = found.pop(f"`{module}`")
    return found


def current_page():
    return numpy_support.with_table(PAGE, groups())


if __name__ == "__main__":
    if not PAGE.exists():
        PAGE.write_text("# SciPy support\n\n<!-- table -->\n<!-- end -->\n")
    PAGE.write_text(current_page())
