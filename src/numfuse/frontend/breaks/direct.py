"""A function that has turned out to be one region gets a *direct* driver, which has no sites.

    def change(u, t):                  def change(u, t):
        near = np.roll(u, 1)               results = region(u)
        return near - u * u                if results.__class__ is tuple: return results[1]
                                           refused(results)
                                           near = np.roll(u, 1)
                                           return near - u * u

Its variables need no cells, so a callback for SciPy costs little more than if it were decorated.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import CodeType

from numfuse.frontend.breaks.drivers import (
    REFUSED,
    REGION,
    Anatomy,
    compile_driver,
    operations,
    written,
)
from numfuse.frontend.breaks.outlining import Outlined, parsed
from numfuse.frontend.rewrite import source

_PART = "_nf_part"
# After only these, a variable has a value either in every call or in none.
_STRAIGHT = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Pass, ast.Global, ast.Nonlocal)


def is_whole(anatomy: Anatomy, statements: Sequence[ast.stmt]) -> bool:
    """Whether these end the function, and those before them are not worth a site."""
    body = anatomy.tree.body
    before = body[: -len(statements)]
    is_plain = all(isinstance(one, _STRAIGHT) for one in before) and not operations(before)
    return statements[-1] is body[-1] and is_plain


def direct_driver(anatomy: Anatomy, count: int, outlined: Outlined) -> CodeType:
    """For the region of the last `count` statements."""
    body, shared = anatomy.tree.body, outlined.code.co_freevars
    # Defining the region's function here is the quickest way to give it its cells.
    lines = [f"def {_PART}(): {', '.join(shared)}"] if shared else []
    arguments = ", ".join([_PART] * bool(shared) + list(outlined.interface.parameters))
    result = "_nf_results[1]" if outlined.returns else ""
    lines += [
        f"_nf_results = {REGION}({arguments})",
        f"if _nf_results.__class__ is ().__class__: return {result}",
        f"{REFUSED}()",
    ]
    made = written(anatomy, ())
    made[-count:-count] = parsed("\n".join(lines), body[-count])
    code = compile_driver(anatomy, made)
    constants = [
        outlined.code if isinstance(one, CodeType) and one.co_name == _PART else one
        for one in code.co_consts
    ]
    return source.with_source(code.replace(co_consts=tuple(constants)), anatomy.tree)
