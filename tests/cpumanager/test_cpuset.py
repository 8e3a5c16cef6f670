import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelet.cpumanager.cpuset import CpuSet, CpuSetError

ids = st.frozensets(st.integers(0, 200))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [("", ""), ("\n", ""), ("4,5", "4-5"), ("7,0,1,2", "0-2,7"), (" 1-3, 2-9\n", "1-9")],
)
def test_prints_as_the_kubelet_does(text, canonical):
    assert str(CpuSet.parse(text)) == canonical


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3-1", "runs backwards"),
        ("1,,2", "not a number"),
        ("-1", "not a number"),
        ("\N{ARABIC-INDIC DIGIT ONE}", "not a number"),
        ("0-99999999999", "above the highest id"),
    ],
)
def test_malformed_text_names_the_cause(text, cause):
    with pytest.raises(CpuSetError, match=cause):
        CpuSet.parse(text)


@given(ids, ids)
def test_behaves_like_a_set(left, right):
    a, b = CpuSet.of(left), CpuSet.of(right)
    assert CpuSet.parse(str(a)) == a
    assert list(a) == sorted(left)
    assert (set(a | b), set(a & b), set(a - b)) == (left | right, left & right, left - right)
    assert (a <= b, len(a), 7 in a) == (left <= right, len(left), 7 in left)


@given(st.text("0123456789-, \n") | st.text() | st.integers().map("0-{}".format))
def test_any_text_is_a_set_or_a_cpuset_error(text):
    try:
        cpus = CpuSet.parse(text)
    except CpuSetError as error:
        message = str(error)
    else:
        message = str(cpus)
        assert CpuSet.parse(message) == cpus
    assert message.isprintable()
