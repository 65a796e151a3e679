"""Every name that release 0.1.0 serialized or showed to users is still there, with the same type."""

from pathlib import Path

import pytest

from tests.compatibility.formats import FORMATS

RELEASED = Path(__file__).with_name("0.1.0") / "formats"


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.iterdir()))
def test_format_keeps_released_names_and_requires_no_new_field(name):
    released, current = set((RELEASED / f"{name}.txt").read_text().splitlines()), set(FORMATS[name]())
    assert sorted(line for line in released - current if not line.endswith(" is required")) == []

    released_objects = {line.removesuffix(": object") for line in released if line.endswith(": object")}
    new_requirements = (line for line in current - released if line.endswith(" is required"))
    # A response of the API may gain a field that is always present. Its clients only read it.
    assert name == "api" or [line for line in new_requirements if line.rpartition(".")[0] in released_objects] == []
