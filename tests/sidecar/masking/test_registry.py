import base64
import binascii
import html
import json
import quopri
import random
import re
from itertools import pairwise, product
from urllib.parse import quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.secret import Secret
from outgate_sidecar.masking.registry import MAX_USERS, MAX_VALUES_PER_NAME, SecretRegistry, StreamMasker
from tests.support.tokens import TOKEN_SAMPLES, generate_text

secrets = st.text('abcXYZ019+/=-_ é"', min_size=8, max_size=40).map(lambda text: f"k{text}".encode())


def create_registry(*values):
    masks = SecretRegistry()
    for value in values:
        masks.add("name", Secret(value))
    return masks


@given(secrets, st.lists(st.binary(max_size=30), min_size=2, max_size=4), st.lists(st.integers(0, 200), max_size=12))
def test_stream_masking_is_independent_of_chunk_boundaries(secret, fillers, offsets):
    masks = create_registry(secret)
    data = secret.join(fillers)
    masker = StreamMasker(masks)
    output = b"".join(masker.feed(data[a:b]) for a, b in pairwise([0, *sorted(offsets), len(data)])) + masker.finish()
    assert output == masks.mask(data) and secret not in output and len(output) == len(data)


@given(
    secrets, st.binary(max_size=5), st.binary(max_size=5), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode])
)
def test_base64_is_masked_at_any_alignment(secret, before, after, encode):
    assert create_registry(secret).mask(encode(before + secret + after)).count(b"*") >= len(secret) * 4 // 3 - 2


def test_withheld_length_is_the_same_for_correct_and_incorrect_guesses():
    masks = create_registry(b"sk-correct-horse")
    assert StreamMasker(masks).feed(b"say sk-corr") == StreamMasker(masks).feed(b"say sk-wron") == b"say "


def test_boundary_flushes_and_the_rest_of_the_secret_is_masked():
    masker = StreamMasker(create_registry(b"sk-correct-horse"))
    assert [masker.feed(part, boundary=True) for part in (b"a sk-c", b"orrect-horse b")] == [
        b"a sk-c",
        b"*" * 12 + b" b",
    ]


def test_oldest_value_of_a_name_is_evicted():
    values = [b"secret-%d" % number for number in range(MAX_VALUES_PER_NAME + 1)]
    masks = create_registry(*values[:-1], values[0], values[-1])
    assert [value for value in values if masks.mask(value) == value] == [values[1]]


SECRET = b"sk-Zq8+vT3/xK9=mW2&pL7~~~?>bN4<cR6yH1"
PEM_KEY = f"-----BEGIN KEY-----\n{generate_text(64)}\n{generate_text(40)}+/==\n-----END KEY-----".encode()
ESCAPES = {
    "percent": (b"%%%02X", b"%%%02x"),
    "json": (b"\\u%04x", b"\\u%04X"),
    "html": (b"&#%d;", b"&#x%X;", b"&#x%04x;"),
    "nested": (b"%%25%02X", b"&amp;#%d;", b"\\\\u%04x"),
}


def mask_in_chunks(masks, data, offsets):
    masker = StreamMasker(masks)
    return b"".join(masker.feed(data[a:b]) for a, b in pairwise([0, *sorted(offsets), len(data)])) + masker.finish()


def wrap_lines(data, column, line_end):
    return line_end.join(data[index : index + column] for index in range(0, len(data), column))


def assert_masked_at_every_split(masks, data, min_count):
    masked = masks.mask(data)
    assert masked.count(b"*") >= min_count and len(masked) == len(data)
    assert mask_in_chunks(masks, data, range(len(data))) == masked
    for offset in range(0, len(data), 5):
        assert mask_in_chunks(masks, data, [offset]) == masked


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\\n", b"\\r\\n", b"\\\\n", b"\n    ", b"&#13;\n", b"%0A"])
@pytest.mark.parametrize("column", [20, 60, 64, 76])
def test_wrapped_base64_is_masked_at_every_offset(column, line_end):
    masks, rng = create_registry(SECRET), random.Random(column)
    for offset in range(column):
        encode = rng.choice([base64.b64encode, base64.urlsafe_b64encode])
        data = wrap_lines(encode(rng.randbytes(offset) + SECRET + rng.randbytes(60)), column, line_end)
        masked = masks.mask(data)
        assert masked.count(b"*") >= len(SECRET) * 4 // 3 - 2 and len(masked) == len(data)
        line_starts = [match.end() for match in re.finditer(re.escape(line_end), data)]
        for offsets in (line_starts, rng.sample(range(len(data)), 12)):
            assert mask_in_chunks(masks, data, offsets) == masked


@pytest.mark.parametrize("notation", ESCAPES)
@pytest.mark.parametrize("seed", range(6))
def test_secret_with_any_characters_escaped_is_masked(notation, seed):
    rng = random.Random(seed)
    encoded = b"".join(
        rng.choice(ESCAPES[notation]) % byte if rng.random() < seed / 5 else bytes([byte]) for byte in SECRET
    )
    assert_masked_at_every_split(create_registry(SECRET), b"key=%b end" % encoded, len(encoded))


@pytest.mark.parametrize("secret", [SECRET, PEM_KEY, 'pä ß"%41\\n😀word'.encode(), b"41+a/b\\"], ids=len)
@pytest.mark.parametrize(
    "encode",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n  "),
        lambda data: html.escape(data.decode()).replace("+", "&#43;").encode(),
        lambda data: json.dumps(data.decode()).replace("/", "\\/").encode(),
        lambda data: json.dumps(json.dumps(data.decode())).encode(),
        lambda data: quote_plus(data).encode(),
        lambda data: wrap_lines(data.hex().encode(), 60, b"\n"),
        lambda data: data.hex().upper().encode(),
        lambda data: quopri.encodestring(b"x" * 71 + data),
        lambda data: base64.b64encode(data.replace(b"\n", b"\r\n")),
    ],
    ids=["crlf", "indented", "html", "json", "nested-json", "form", "hex", "upper-hex", "quoted-printable", "base64"],
)
def test_common_encodings_are_masked(secret, encode):
    assert_masked_at_every_split(
        create_registry(secret), b"key=%b;" % encode(secret), len(secret) - secret.count(b"\n")
    )


@pytest.mark.parametrize("encode", [bytes, base64.b64encode, lambda data: quote_plus(data).encode()])
def test_withheld_length_is_independent_of_the_guess_after_the_prefix(encode):
    masks = create_registry(SECRET)
    for length in range(6, len(SECRET) - 3):
        outputs = {StreamMasker(masks).feed(b"say " + encode(SECRET[:length] + bytes([guess]))) for guess in SECRET}
        assert outputs == {b"say "}


@pytest.mark.parametrize(
    "event",
    [b"data: sk-Zq\n\n", b"data: c2stWnE\r\n\r\n", b'{"text":"sk-"}\n', b"--- PASS task-runner s\n", b"100%\n", b"g\n"],
)
def test_complete_event_or_line_is_not_delayed(event):
    assert StreamMasker(create_registry(SECRET, PEM_KEY).create_view(token_formats=True)).feed(event) == event


def test_secret_that_starts_with_another_is_masked_in_full():
    assert mask_in_chunks(create_registry(SECRET[:12], SECRET), SECRET, range(40)) == b"*" * len(SECRET)


def test_each_secret_in_a_stream_is_counted_once():
    names = []
    masks = SecretRegistry(names.append)
    masks.add("api", Secret(SECRET))
    mask_in_chunks(masks, SECRET + b" and " + SECRET, range(80))
    assert names == ["api", "api"]


@pytest.mark.parametrize(("template", "token"), TOKEN_SAMPLES)
def test_well_known_token_is_masked_only_with_token_formats(template, token):
    masks, data = create_registry(SECRET), (template % token).encode()
    assert masks.mask(data) is data
    assert masks.create_view(token_formats=True).mask(data).decode() == template % re.sub(".", "*", token)
    assert_masked_at_every_split(masks.create_view(token_formats=True), data, len(token) - token.count("\n"))


@pytest.mark.parametrize(
    "encode",
    [bytes, base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes, base64.b16encode, binascii.hexlify],
)
def test_secret_of_another_user_is_masked_in_each_encoding(encode):
    rng, masks = random.Random(17), SecretRegistry()
    values = [base64.b64encode(rng.randbytes(45)) for _ in range(40)]
    for index, value in enumerate(values):
        masks.get_user_secrets(f"user{index}").add("own", Secret(value))
    view = masks.create_view(token_formats=False, principal="user1")
    for value, offset in product((values[0], values[-1]), range(3)):
        data = encode(b" " * offset + value + b" ")
        assert view.mask(data).count(b"*") >= len(data.replace(b"\n", b"")) - 10
        masker = StreamMasker(view)
        assert masker.feed(data[:5]) + masker.feed(data[5:-3]) + masker.finish(data[-3:]) == view.mask(data)


def test_secret_that_two_users_share_is_masked_until_both_are_evicted():
    masks, value = SecretRegistry(), b"Shared0Secret1Value2"
    for principal in ("ann", "bob"):
        masks.get_user_secrets(principal).add("own", Secret(value))
    for index in range(MAX_USERS - 1):
        masks.get_user_secrets(f"user{index}")
    assert masks.mask(value) == b"*" * len(value)
    masks.get_user_secrets("last")
    assert masks.mask(value) == value
