"""The page that says what is supported, and the refusals that it promises."""

import inspect

import numpy as np
import numpy_support
import pytest
import scipy_support

import numfuse as nf


@pytest.mark.parametrize("writer", [numpy_support, scipy_support], ids=["numpy", "scipy"])
def test_the_table_is_up_to_date(writer):
    page = writer.PAGE.read_text()
    assert page == writer.current_page(), f"run `python tests/{writer.__name__}.py`"


def named_parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {p.name: p for p in parameters if p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)}


def test_the_page_names_every_keyword_that_is_refused():
    page, missing = numpy_support.PAGE.read_text(), set()
    for _, _, function, lowering in numpy_support.functions():
        if function is np.complex128:
            continue  # Before NumPy 2.4 it shows the signature of Python's `complex`.
        ours = named_parameters(lowering.function)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in ours.values()):
            theirs = named_parameters(function).values()
            missing |= {p.name for p in theirs if p.kind is not p.VAR_KEYWORD} - set(ours)
    assert [name for name in missing if f"`{name}=`" not in page] == []


def zeros_like_another(x):
    return np.zeros(3, like=x)


def over_a_buffer(x):
    return np.ndarray(3, buffer=x)


def check_left_to_python(function, args, cause):
    with pytest.raises(nf.CaptureError, match=cause):
        nf.jit(function, strict=True)(*args)
    with pytest.warns(nf.HostCallWarning, match=cause):
        assert repr(nf.jit(function)(*args)) == repr(function(*args))


@pytest.mark.parametrize(
    ("function", "keyword"), [(zeros_like_another, "like"), (over_a_buffer, "buffer")]
)
def test_a_keyword_that_is_not_implemented_is_refused_by_name(function, keyword):
    check_left_to_python(function, [np.ones(3)], f"`{keyword}=`")


def second_element(scale, records):
    return np.copy(records[1])


@pytest.mark.parametrize(
    "array",
    [
        np.array([1, None]),
        np.array(["a", "b"], np.dtypes.StringDType()),
        np.ma.masked_array([1.0, 2.0], [False, True], hard_mask=True),
        np.zeros(2, [("x", float), ("y", object)]),
        np.zeros(2, "V2"),
        np.zeros(2, ">M8[s]"),
    ],
    ids=lambda array: f"{type(array).__name__} of {array.dtype}",
)
def test_an_array_that_holds_no_plain_numbers_is_refused_by_name(array):
    for records in (array, (0, array), [0, array], {1: [array]}):
        check_left_to_python(second_element, (2.0, records), "`records`")
