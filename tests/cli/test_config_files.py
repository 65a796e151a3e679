"""Every file that a user writes is read by one strict loader."""

import pytest
from click.testing import CliRunner

from outgate.loader.yaml_parser import parse_config
from outgate_cli.main import main
from outgate_operator.config import OperatorConfig
from outgate_operator.pods import injection
from outgate_operator.pods.pod_spec import AdmissionError
from outgate_review import config


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize(
    ("arguments", "text", "expected"),
    [
        ("review --config", "audit: {retention: 9d}\nlease: 1m\naudit: {}", ':3: "audit" is set twice'),
        ("review --config", '{"audit": {"retention": "9d",\n"retention": "1d"}}', ':2: "retention" is set twice'),
        ("review --config", "lease: 1m\n---\nlease: 2m", ":3: the file has 2 documents"),
        ("review --config", "audit:\n  retention: 9d\n  auditor: []", ":3: Object contains unknown field `auditor`"),
        ("review --config", "people:\n- name: a\n- name: [b]", ":3: Expected `str`"),
        ("operator --config", "lease: 1m\nlease: 2m", ':2: "lease" is set twice'),
        ("task narrow -f", "rules: [a]\nrules: [b]", ':2: "rules" is set twice'),
        ("test", "cases: []\ncases: []", '"cases" is set twice'),
        ("check", "spec: {}\nspec: {}", '"spec" is set twice'),
    ],
)
def test_invalid_file_is_rejected_with_its_line(tmp_path, prefix, arguments, text, expected):
    path = tmp_path / "file.yaml"
    path.write_bytes(prefix + text.replace("\n", "\r\n").encode())
    result = CliRunner().invoke(main, [*arguments.split(), str(path)])
    assert result.exit_code == 1
    assert expected in result.output


def test_bom_crlf_and_empty_files_are_accepted(tmp_path):
    path = tmp_path / "review.yaml"
    path.write_bytes(b"\xef\xbb\xbf---\r\naudit:\r\n  retention: 9d\r\n---\r\n")
    assert config.load_config(path).audit.retention == "9d"
    assert parse_config(b"# no settings\n", OperatorConfig) == OperatorConfig()


def test_task_annotation_with_duplicate_key_is_rejected():
    annotations = {injection.TASK_ANNOTATION: '{"maxClass": "read", "maxClass": "destructive"}'}
    with pytest.raises(AdmissionError, match='"maxClass" is set twice'):
        injection._parse_task({"annotations": annotations})
