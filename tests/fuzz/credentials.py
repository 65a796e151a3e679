"""The editors of bodies and WebSocket messages, and the local proxy's check of its password."""

import base64
import json
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import parse_qsl

from wsproto.frame_protocol import FrameProtocol

from outgate.protocols.http.body_fields import set_form_field, set_json_field
from outgate.reasons import ActionRefusedError
from outgate.secret import Secret
from outgate_sidecar.http.websocket_messages import MessageEditingSink
from outgate_sidecar.listener import _find_proxy_target
from outgate_sidecar.net.proxy_access import has_password
from tests.fuzz.registry import register_target

KEYS = "d", "token"
# The fuzzer copies the operands of comparisons into its inputs, so an input that has the secret is skipped.
SECRET = "s3cr3t-value"


def check_json(original, edited):
    """Assert that the secret is only at `KEYS`, with no other spelling of either key beside it."""
    if SECRET.encode() in edited and SECRET.encode() not in original:
        assert edited.count(SECRET.encode()) == 1
        with suppress(RecursionError):
            value = json.loads(edited.decode(errors="replace"), object_pairs_hook=list, parse_int=str)
            for key in KEYS:
                [value] = [child for name, child in value if name.casefold() == key]
            assert value == SECRET


@register_target('{"op":2,"d":{"token":"a","Token":1},"D":{"x":[1.0]}}', '{"d":"a"}')
def json_credential(data):
    for create in (False, True):
        with suppress(ActionRefusedError):
            check_json(data, edited := set_json_field(data, KEYS, SECRET, create=create))
            assert not create or SECRET.encode() in edited


@register_target("text=a&d[token]=b;D%5Btoken%5D[]=c&d[other]=e")
def form_credential(data):
    edited = set_form_field(data, KEYS, SECRET).decode("latin-1")
    assert [value for name, value in parse_qsl(edited, encoding="latin-1") if name == "d[token]"] == [SECRET]
    assert set_form_field(edited.encode("latin-1"), KEYS, None) == set_form_field(data, KEYS, None)


def encode_frames(*messages):
    """Return text frames with a mask of zeros, so that the fuzzer can mutate their payloads."""
    return b"".join(bytes([first_byte, 128 | len(text)]) + bytes(4) + text for first_byte, text in messages)


@register_target(b"\3" + encode_frames((0x01, b'{"d":{"tok'), (0x89, b"ping"), (0x80, b'en":"a"}}'), (0x88, b"")))
def message_credential(data):
    """The first byte of `data` is the chunk size."""
    reader, size = FrameProtocol(client=False, extensions=[]), (data[0] if data else 0) or 1
    edited_messages = []

    def edit_message(message):
        check_json(message, edited := set_json_field(message, KEYS, SECRET))
        edited_messages.append(edited)
        return edited

    sink = MessageEditingSink(SimpleNamespace(send_body=reader.receive_bytes), edit_message)
    with suppress(ActionRefusedError):
        for offset in range(1, len(data), size):
            sink.send_body(data[offset : offset + size])
    payloads = [frame.payload for frame in reader.received_frames() if not frame.opcode.iscontrol()]
    sent_messages = [payload.encode() if isinstance(payload, str) else payload for payload in payloads]
    assert sent_messages == edited_messages[: len(sent_messages)]


PROXY_TOKEN = base64.b64encode(b"outgate:password")


@register_target(
    b"CONNECT localhost:443 HTTP/1.1\r\nProxy-Authorization: Basic %b\r\n\r\n" % PROXY_TOKEN,
    b"GET http://[::1]:80/a HTTP/1.1\r\nX-Proxy-Authorization: Basic %b\r\nHost: a\r\n\r\n" % PROXY_TOKEN,
)
def proxy_head(data: bytes) -> None:
    """A head is accepted only with the exact token in Proxy-Authorization, and only its first line names the target."""
    request_line, *lines = data.split(b"\r\n")
    if has_password(data, Secret(b"password")):
        values = [
            value.split()
            for name, _, value in (line.partition(b":") for line in lines)
            if name.lower() == b"proxy-authorization"
        ]
        assert any(words[1:2] == [PROXY_TOKEN] and words[0].lower() == b"basic" for words in values)
    assert not has_password(data, Secret(data + b"other"))
    if lines:
        assert _find_proxy_target(data) == _find_proxy_target(request_line + b"\r\n")
