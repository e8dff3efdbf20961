import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.models.quantity import format_quantity, parse_quantity


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("10Gi", 10 << 30),
        ("1.5Gi", 1536 << 20),
        ("10G", 10**10),
        ("1k", 1000),
        ("1e3", 1000),
        ("1E", 10**18),
        ("1Ei", 1 << 60),
        ("1500m", 2),
        (".5Ki", 512),
        ("+7", 7),
        ("-1Mi", -(1 << 20)),
        (1048576, 1 << 20),
        (1e10, 10**10),
    ],
)
def test_reads_what_kubernetes_reads(text, number):
    assert parse_quantity(text) == number


@pytest.mark.parametrize(
    "text",
    ["10 GB", "10GB", "10GiB", "10gi", "1K", "", "Gi", "1,5Gi", "10Gi\n", "1e999999999", "٣Gi",
     True, None, [1], float("inf")],
)  # fmt: skip
def test_refuses_the_rest_with_an_example(text):
    with pytest.raises(ValueError, match="such as 10Gi"):
        parse_quantity(text)


@settings(derandomize=True)
@given(st.integers(0, 1 << 40), st.integers(0, 30))
def test_a_formatted_quantity_reads_back(number, shift):
    assert parse_quantity(format_quantity(number << shift)) == number << shift
