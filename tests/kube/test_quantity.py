import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelet.kube.quantity import Quantity, QuantityError

q = Quantity.parse
FACTORS = {
    **{suffix: Fraction(1000) ** (i - 3) for i, suffix in enumerate([*"num", "", *"kMGTPE"])},
    **{f"{letter}i": Fraction(1024) ** (i + 1) for i, letter in enumerate("KMG")},
    **{f"e{power}": Fraction(10) ** power for power in (-12, -1, 0, 4, 300)},
}
numbers = st.from_regex(r"[0-9]{1,8}(\.[0-9]{0,12})?|\.[0-9]{1,12}", fullmatch=True)
suffixes = st.sampled_from(sorted(FACTORS))


@pytest.mark.parametrize(
    ("text", "milli", "value", "canonical"),
    [
        ("417m", 417, 1, "417m"),
        ("1.001", 1001, 2, "1001m"),
        ("2000m", 2000, 2, "2"),
        ("0.1m", 1, 1, "100u"),
        ("1.", 1000, 1, "1"),
        ("+.5", 500, 1, "500m"),
        ("-1.5", -1500, -2, "-1500m"),
        ("1E", 10**21, 10**18, "1E"),
        ("1E3", 10**6, 1000, "1e3"),
        ("1e-30", 1, 1, "1e-9"),
        ("1.5Gi", 1536000 << 20, 1536 << 20, "1536Mi"),
        ("0.5Ki", 512000, 512, "512"),
        ("1.1Ki", 1126400, 1127, "1126400m"),
        ("9Ei", (2**63 - 1) * 1000, 2**63 - 1, str(2**63 - 1)),
        ("0Gi", 0, 0, "0"),
    ],
)
def test_spellings(text, milli, value, canonical):
    assert (q(text).milli, q(text).value, str(q(text))) == (milli, value, canonical)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected a number"),
        (".", "expected a number"),
        ("NaN", "expected a number"),
        ("\N{ARABIC-INDIC DIGIT ONE}", "expected a number"),
        ("1K", r"write Ki \(powers of 1024\) or k"),
        ("1GB", "write Gi"),
        ("512mb", "write Mi"),
        ("1 Gi", "no space"),
        ("0,5", "with a point"),
        ("1e", "unknown suffix"),
        ("1e3Ki", "unknown suffix"),
        ("1e999999999", "exponent is beyond the limit"),
        ("1e-999999999", "exponent is beyond the limit"),
        ("9" * 5000, "longer than"),
    ],
    ids=lambda each: each[:20],
)
def test_malformed_text_names_the_cause(text, cause):
    with pytest.raises(QuantityError, match=cause):
        q(text)


def test_a_sum_keeps_the_family_of_its_first_non_zero_term():
    assert str(Quantity() + q("1Gi") + q("1048576")) == "1025Mi"
    assert str(q("1k") + q("1Ki") - q("24")) == "2k"


@given(numbers, suffixes)
def test_agrees_with_fractions_and_reads_back(number, suffix):
    exact, amount = Fraction(number) * FACTORS[suffix], q(number + suffix)
    assert (amount.milli, amount.value) == (math.ceil(exact * 1000), math.ceil(exact))
    assert q(str(amount)) == amount
    assert hash(q(str(amount))) == hash(amount)


@given(st.integers(), st.integers())
def test_arithmetic_and_order(a, b):
    left, right = Quantity.of_milli(a), Quantity.of_milli(b)
    assert ((left + right).milli, (left - right).milli) == (a + b, a - b)
    assert (left < right, left >= right, bool(left)) == (a < b, a >= b, bool(a))


@given(st.text("0123456789.+-eEKMimk ,_\n") | st.text())
def test_any_text_is_a_quantity_or_a_quantity_error(text):
    try:
        amount = q(text)
    except QuantityError:
        return
    assert q(str(amount.as_stored())) == amount.as_stored()
