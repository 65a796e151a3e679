"""`outgate diff`, and the directories that it, `check` and `test` take."""

import json

import pytest
from click.testing import CliRunner

from outgate_cli.diff.output import MAX_MARKDOWN_BYTES
from outgate_cli.main import main
from tests.support.policies import POLICY_HEADER
from tests.support.prerequisites import ROOT

READ = POLICY_HEADER + "  http:\n    - {name: read, hosts: [api.test]}\n"
WILDCARD = READ + "    - {name: wildcard, hosts: ['*.other.test']}\n"
CEILING = "apiVersion: outgate.dev/v1alpha1\nkind: ClusterAgentPolicy\nmetadata: {name: base}\nspec:\n"
DENY_OTHER = CEILING + "  deniedHosts: ['*.other.test']\n"


@pytest.fixture
def run_on_files(tmp_path, monkeypatch):
    def run(files, *arguments):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return result.exit_code, result.output

    monkeypatch.chdir(tmp_path)
    return run


def test_added_wildcard_rule_exits_1_with_an_example(run_on_files):
    assert run_on_files({"old.yaml": READ, "new.yaml": WILDCARD}, "diff", "old.yaml", "new.yaml") == (
        1,
        "Widened in sample:\n"
        "  rule wildcard: GET, HEAD https://*.other.test\n"
        "    for example GET https://any.other.test/example\n"
        '    was deny (no-rule); now allow (rule "wildcard")\n\n'
        "1 widened, 0 narrowed, 0 cannot tell.\n",
    )
    exit_code, output = run_on_files({}, "diff", "new.yaml", "old.yaml", "--json")
    assert (exit_code, [change["kind"] for change in json.loads(output)[0]["changes"]]) == (0, ["narrowed"])


def test_invalid_policy_exits_2(run_on_files):
    exit_code, output = run_on_files({"old/a.yaml": READ, "new/a.yaml": READ + "  ["}, "diff", "old", "new")
    assert exit_code == 2
    assert "new/a.yaml:" in output


def test_directories_are_paired_by_policy_name_under_their_ceilings(run_on_files):
    files = {"old/a.yaml": READ, "new/moved/b.yml": WILDCARD, "new/chart.yaml": "{{ template }}: ["}
    files |= {"old/ceiling.yaml": DENY_OTHER, "new/ceiling.yaml": DENY_OTHER}
    assert run_on_files(files, "diff", "old", "new") == (0, "Nothing is widened or narrowed.\n")
    assert run_on_files({"old/a.yaml": WILDCARD, "new/ceiling.yaml": CEILING + "  {}"}, "diff", "old", "new")[0] == 1


def test_ceiling_that_may_not_select_the_namespace_hides_no_widening(run_on_files):
    ceiling = DENY_OTHER + "  namespaceSelector: {matchLabels: {tier: strict}}\n"
    files = {"old.yaml": READ, "new.yaml": WILDCARD, "ceiling.yaml": ceiling}
    assert run_on_files(files, "diff", "old.yaml", "new.yaml", "--ceiling", "ceiling.yaml")[0] == 1


def test_markdown_is_bounded_and_quotes_the_policy(run_on_files):
    rules = "".join(f"    - {{name: r{n}, hosts: [x.test], paths: ['/`<b>{n}{'x' * 200}']}}\n" for n in range(150))
    _, output = run_on_files({"old.yaml": READ, "new.yaml": READ + rules}, "diff", "old.yaml", "new.yaml", "--markdown")
    assert output.startswith("### Outgate: 150 widened")
    assert "`` GET, HEAD https://x.test/`<b>0x" in output
    assert "more are not listed" in output
    assert len(output) < MAX_MARKDOWN_BYTES + 500


def test_each_example_policy_is_a_widening_of_nothing(run_on_files):
    for path in sorted((ROOT / "examples").glob("*.yaml")):
        if not path.stem.endswith(".test"):
            _, output = run_on_files({"empty.yaml": ""}, "diff", "empty.yaml", str(path), "--json")
            assert all(any(change["example"] for change in policy["changes"]) for policy in json.loads(output)), path


def test_check_and_test_take_a_directory(run_on_files):
    cases = "policy: a.yaml\ncases: [{http: GET https://api.test/, expect: allow}]\n"
    files = {"repo/team/a.yaml": WILDCARD, "repo/team/cases.yaml": cases, "repo/ceiling.yaml": DENY_OTHER}
    files |= {"repo/values.yaml": "{{ template }}: [", "repo/.git/old.yaml": READ + "  [", "empty/notes.txt": ""}
    exit_code, output = run_on_files(files, "check", "repo")
    assert exit_code == 0
    assert 'repo/team/a.yaml: policy "sample" is valid' in output
    assert 'denies hosts of the rule "wildcard"' in output
    assert "1 passed, 0 failed" in run_on_files({}, "test", "repo")[1]
    assert [run_on_files({}, command, "empty")[0] for command in ("check", "test")] == [1, 1]
    assert run_on_files({"repo/broken.yaml": READ + "  ["}, "check", "repo")[0] == 1
