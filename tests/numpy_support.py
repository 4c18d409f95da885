"""Writes the table in docs/numpy-support.md from the registry: `python tests/numpy_support.py`."""

import collections
import re
from pathlib import Path

import numpy as np

import numfuse.api.public  # noqa: F401  (Importing it fills the registry.)
from numfuse.frontend.origins import COVERED
from numfuse.frontend.values import lowerings

PAGE = Path(__file__).parents[1] / "docs" / "numpy-support.md"
REFUSED_METHODS = {"resize", "setflags"}
# Not every supported version of NumPy has it, and the page must not depend on the version.
DEPRECATED = {"row_stack"}
NAMESPACES = {
    "np": np,
    "np.linalg": np.linalg,
    "np.fft": np.fft,
    "np.lib.stride_tricks": np.lib.stride_tricks,
    "np.polynomial.polynomial": np.polynomial.polynomial,
}


def functions():
    """The namespace, name, object and lowering of each of NumPy's names that is compiled."""
    for prefix, module in NAMESPACES.items():
        for name in sorted(set(dir(module)) - DEPRECATED):
            item = vars(module).get(name)
            lowering = lowerings.lookup(item) or lowerings.lookup(
                getattr(type(item), "__getitem__", None)  # As `np.r_`.
            )
            # Names such as `np.long` vary with the platform.
            is_scalar_type = any(item is cls for cls in np.sctypeDict.values())
            is_alias = is_scalar_type and name != np.dtype(item).name
            if lowering and not name.startswith("_") and not is_alias:
                yield prefix, name, item, lowering


def groups():
    found = collections.defaultdict(list)
    for prefix, name, item, _ in functions():
        found[f"`{prefix}` ufuncs" if isinstance(item, np.ufunc) else f"`{prefix}`"].append(name)
    found["`np`"].append("fromiter")  # It is captured as a loop, and has no lowering.
    for title, table in (("methods", lowerings.METHODS), ("attributes", lowerings.ATTRIBUTES)):
        found[f"`ndarray` {title}"] = set(table) & set(dir(np.ndarray)) - REFUSED_METHODS
    for module, path in optional_names():
        if not module.startswith("scipy."):
            found[re.sub("^`numpy", "`np", f"`{module}`")].append(path)
    return found


def optional_names():
    """The module and path of each function that is lowered by name, or covered by its source."""
    for places in lowerings.OPTIONAL.values():
        yield from ((module, path.removesuffix(".__func__")) for module, path in places)
    for name, packages in COVERED.items():
        yield from ((package.rstrip("."), name) for package in packages)


def table(groups):
    rows = [
        f"| {title} | {', '.join(f'`{name}`' for name in sorted(names))} |"
        for title, names in sorted(
            groups.items(), key=lambda pair: (pair[0][:3] != "`np", pair[0].replace("`", ""))
        )
    ]
    return "\n".join(["| Where | What compiles |", "|---|---|", *rows])


def with_table(page, groups):
    between = r"(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)"
    return re.sub(between, table(groups) + "\n", page.read_text())


def current_page():
    return with_table(PAGE, groups())


if __name__ == "__main__":
    PAGE.write_text(current_page())
