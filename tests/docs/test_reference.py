import pytest

from docs.generator.limits import format_value
from docs.generator.pages import DIRECTORY, render_pages


def test_reference_pages_match_the_code():
    for name, text in render_pages().items():
        assert (DIRECTORY / name).read_text() == text, f"docs/reference/{name} is outdated; run `make reference`"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("MAX_BODY_BYTES", 2**20, "1 MiB"),
        ("MAX_QUERY_BYTES", 1232, "1,232 bytes"),
        ("IDLE_SECONDS", 60.0, "60 s"),
        ("LEASE_SECONDS", 900, "15 min"),
        ("POLL_SECONDS", 0.25, "250 ms"),
        ("MAX_RULES", 10000, "10,000"),
    ],
)
def test_limit_is_shown_in_the_unit_that_its_name_states(name, value, expected):
    assert format_value(name, value) == expected
