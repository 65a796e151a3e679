import pytest

from outgate_sidecar.credentials.backend_factories import create_file_backend
from tests.support.credentials import CredentialClient, build_credential_spec


@pytest.mark.parametrize(
    "text", [b"api: 0123e4", b"\xef\xbb\xbfapi: 0123e4\r\n", b"other: abcd\n---\napi: {token: 0123e4}\n---\n"]
)
async def test_scalar_value_is_sent_verbatim(text):
    assert (
        await CredentialClient(create_file_backend(text), build_credential_spec()).get_authorization()
        == "Bearer 0123e4"
    )


async def test_a_missing_entry_is_named():
    detail = await CredentialClient(create_file_backend(b""), build_credential_spec()).get_refusal_detail()
    assert '"api"' in detail
    assert "no entry" in detail


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (b"other: fine\napi: hunter2: x", "line 2"),
        (b"api: *hunter2", "line 1"),
        (b"api: hunter2\xff", "not valid YAML"),
        (b"api: hunter2\napi: other", "repeats a key at line 2"),
        (b"api:\n  hunter2: a\n  hunter2: b", "repeats a key at line 3"),
        (b"api: hunter2\n---\napi: other", "repeats a key at line 3"),
        (b"hunter2", "not a mapping"),
        (b"api: [hunter2]", "entry 1"),
        (b"hunter2:", "entry 1"),
        pytest.param(b"api: " + b"{a: " * 600 + b"hunter2", "not valid YAML", id="deep"),
        pytest.param(b"api: hunter2" + b" " * (1 << 20), "1 MiB", id="large"),
    ],
)
def test_invalid_file_error_does_not_quote_content(text, expected_message):
    with pytest.raises(ValueError, match=expected_message) as raised:
        create_file_backend(text)
    assert "hunter2" not in str(raised.value)
