import json
import sysconfig
from pathlib import Path

import pytest

from outgate.containment.signals import detect_secrets
from outgate.records.redaction import redact_command
from outgate.token_formats import find_tokens
from tests.support.tokens import TOKEN_SAMPLES, generate_text


@pytest.mark.parametrize(("template", "token"), TOKEN_SAMPLES)
def test_token_is_found_signalled_and_redacted(template, token):
    text = template % token
    assert [text[start:end] for start, end, _ in find_tokens(text.encode())] == [token]
    assert detect_secrets(text.encode())
    assert token[-16:] not in redact_command(text) and token[4:20] not in redact_command(text)
    assert list(find_tokens(json.dumps({"text": f"line\n{text}"}).replace("/", "\\/").encode()))


@pytest.mark.parametrize(
    "text",
    [
        "ghs_installation_token_from_the_environment_or_the_cache = load()",
        "PRIVATE-TOKEN: glpat-YOUR_ACCESS_TOKEN_GOES_HERE",
        "aws_secret_access_key=credentials.secret_access_key, aws_session_token=credentials.token",
        '{"temp_clone_token": "", "name": "abcdefghijklmnopqrstuvwxyz0123"}',
        'class="task-admin-panel-with-a-very-long-name-for-its-sidebar-2"',
        "npm_config_registry=hf_hub_download",
        f"https://b.s3.test/k?X-Amz-Credential=ASIA{generate_text(16).upper()}&X-Amz-Security-Token={generate_text(400)}",
        f"https://raw.test/o/r/main/f?token={generate_text(29).upper()}&jwt=eyJ{generate_text(20)}.{generate_text(90)}.a",
    ],
    ids=lambda text: text[:24],
)
def test_identifiers_and_presigned_urls_are_not_tokens(text):
    assert not list(find_tokens(text.encode()))


def test_standard_library_source_contains_no_token():
    paths = list(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    assert paths and not [path for path in paths if list(find_tokens(path.read_bytes()))]
