from pathlib import Path
from typing import TYPE_CHECKING

import click

from outgate.escaping import escape_control_characters
from outgate_cli.policy_directories import FILE_OR_DIRECTORY, find_test_files
from outgate_cli.policy_files import POLICY_FILE, ceiling_option, name_option

if TYPE_CHECKING:
    from outgate_cli.suites import SuiteRunner


@click.command()
@click.argument("files", nargs=-1, required=True, type=FILE_OR_DIRECTORY, metavar="FILE...")
@click.option("-f", "--file", "policy_file", type=POLICY_FILE, metavar="POLICY", help="In place of each FILE's policy.")
@name_option
@ceiling_option
@click.option("--strict", is_flag=True, help="Exit 1 too if no case reaches some rule.")
@click.option("-v", "--verbose", is_flag=True, help="List the cases that pass too.")
@click.option("--json", "as_json", is_flag=True, help="Print cases, unreached and errors as JSON.")
def command(
    files: tuple[Path, ...],
    policy_file: Path | None,
    policy_name: str | None,
    strict: bool,
    verbose: bool,
    as_json: bool,
) -> None:
    """Run cases against a policy, and report the rules that none reaches. Nothing is sent.

    \b
    policy: policy.yaml
    cases:
      - {http: GET https://api.example.com/items/1, expect: allow}
      - {ssh: deploy@host.example.com reboot, expect: deny}

    Exits 1 if a case fails, or a FILE has an error. A directory stands for the test files below it.
    """
    import msgspec

    from outgate_cli.suites import SuiteRunner

    runner = SuiteRunner(policy_file, policy_name)
    for path in find_test_files(files):
        runner.run_file(path)
    uncovered = runner.find_uncovered_rules()
    if as_json:
        click.echo(msgspec.json.encode({"cases": runner.cases, "unreached": uncovered, "errors": runner.errors}))
    else:
        _print_results(runner, verbose)
    if runner.errors or any(case.failure for case in runner.cases) or (strict and uncovered):
        raise SystemExit(1)


def _print_results(runner: SuiteRunner, verbose: bool) -> None:
    uncovered = runner.find_uncovered_rules()
    lines = list(runner.errors)
    for case in runner.cases:
        if case.failure:
            lines += [f"{case.file}:{case.line}: failed: {case.name}", f"  {case.failure}"]
        elif verbose:
            lines.append(f"{case.file}:{case.line}: passed: {case.name}")
    lines += [f'{rule.file}:{rule.line}: warning: no case reaches rule "{rule.rule}"' for rule in uncovered]
    failed_count = sum(bool(case.failure) for case in runner.cases)
    passed_count = len(runner.cases) - failed_count
    if runner.cases:
        lines.append(f"{passed_count} passed, {failed_count} failed, {len(uncovered)} of the rules not reached")
    for line in lines:
        click.echo(escape_control_characters(line))
