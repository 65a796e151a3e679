"""Loading and execution of the test files of `outgate test`."""

from pathlib import Path

import click
import msgspec

from outgate.authoring.cases import CaseSuite
from outgate.authoring.runner import run_suite
from outgate.loader.ceilings import CEILING_PREFIX
from outgate.loader.documents import LocatedFinding, PolicyDocument
from outgate.loader.yaml_parser import MAX_FILE_BYTES, YamlDocument, YamlError, parse_yaml
from outgate.policy.findings import Finding, PolicyError
from outgate.policy.validation import convert_to_model
from outgate_cli.policy_files import format_findings, load_policy


class CaseReport(msgspec.Struct):
    file: str
    line: int
    name: str
    failure: str | None


class UncoveredRule(msgspec.Struct):
    file: str
    line: int
    rule: str


class SuiteRunner:
    """Accumulates case results and errors. A rule is covered if a case in any file matches it."""

    def __init__(self, policy_file: Path | None, policy_name: str | None) -> None:
        self.cases: list[CaseReport] = []
        self.errors: list[str] = []
        self._policy_file, self._policy_name = policy_file, policy_name
        self._policies: dict[tuple[Path, str | None], PolicyDocument] = {}
        self._coverage: dict[tuple[Path, str | None, str], tuple[Path, PolicyDocument, set[str]]] = {}

    def run_file(self, path: Path) -> None:
        try:
            with click.open_file(path, "rb") as file:
                yaml_documents = parse_yaml(file.read(MAX_FILE_BYTES + 1))
            if not yaml_documents:
                raise YamlError(1, "the file holds no cases; add cases: with a list of them")
            if any(
                isinstance(yaml_document.value, dict) and "apiVersion" in yaml_document.value
                for yaml_document in yaml_documents
            ):
                raise YamlError(1, "this is a Kubernetes object, not a file of cases; name a policy with -f")
        except YamlError as error:
            self._add_errors(path, [LocatedFinding(error.line, Finding((), str(error)))])
            return
        for yaml_document in yaml_documents:
            try:
                self._run_document(path, yaml_document)
            except PolicyError as error:
                self._add_errors(
                    path, [LocatedFinding(yaml_document.get_line(finding.field), finding) for finding in error.findings]
                )

    def find_uncovered_rules(self) -> list[UncoveredRule]:
        return [
            UncoveredRule(str(path), document.yaml_document.get_line(("spec", *rule.field)), name)
            for path, document, covered in self._coverage.values()
            for name, rule in document.policy.rules_by_name.items()
            if name not in covered and not name.startswith(CEILING_PREFIX)
        ]

    def _add_errors(self, path: Path, findings: list[LocatedFinding]) -> None:
        self.errors += format_findings(path, sorted(findings, key=lambda located: located.line)).splitlines()

    def _run_document(self, path: Path, yaml_document: YamlDocument) -> None:
        suite = convert_to_model(yaml_document.value, CaseSuite)
        source = self._policy_file or (path.parent / suite.policy if suite.policy else None)
        if source is None:
            raise PolicyError([Finding((), "no policy is named; add policy: with its path from this file, or use -f")])
        if source is not self._policy_file and not source.is_file():
            raise PolicyError([Finding(("policy",), f'"{source}" is not a file; write its path from this file')])
        key = source.resolve(), self._policy_name or suite.policy_name
        if key not in self._policies:
            self._policies[key] = load_policy(source, key[1])
        document = self._policies[key]
        results = run_suite(document.policy, suite)
        *_, covered = self._coverage.setdefault((key[0], document.namespace, document.name), (source, document, set()))
        for result in results:
            covered |= result.reached_rules
            failure = result.failure
            line = yaml_document.get_line(failure.field if failure else result.location)
            self.cases.append(CaseReport(str(path), line, result.name, failure.message if failure else None))
