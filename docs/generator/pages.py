"""The list of generated pages."""

from pathlib import Path

from docs.generator import behavior, chart_values, commands, file_formats, limits, metrics, policy, reasons, review_api

DIRECTORY = Path(__file__).parents[1] / "reference"
_NOTICE = "<!-- Generated from the code by `make reference`. Do not edit. -->"
_GENERATORS = {
    "behavior.md": behavior.generate_page,
    "chart-values.md": chart_values.generate_page,
    "commands.md": commands.generate_page,
    "limits.md": limits.generate_page,
    "metrics.md": metrics.generate_page,
    "policy.md": policy.generate_page,
    "reasons.md": reasons.generate_page,
    "review-api.md": review_api.generate_page,
    "review-configuration.md": file_formats.generate_review_configuration_page,
    "test-files.md": file_formats.generate_test_file_page,
}


def render_pages() -> dict[str, str]:
    """Return the text of each page by its file name."""
    return {name: "\n\n".join([_NOTICE, *generate()]) + "\n" for name, generate in _GENERATORS.items()}
