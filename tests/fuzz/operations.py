"""Git packs, command patterns, pipelines and Kubernetes protobuf."""

import hashlib
import json
import shlex
import zlib
from contextlib import suppress

from outgate.git.evidence import render_evidence
from outgate.git.inspection import PushInspection
from outgate.git.packs import ObjectStore, ObjectType
from outgate.git.push import RefUpdate
from outgate.git.remote import Remote
from outgate.git.report import InspectionError
from outgate.protocols.http.matchers.kubernetes_diff import find_changes, format_diff
from outgate.protocols.http.matchers.kubernetes_protobuf import decode_object
from outgate.protocols.ssh import tokenizer
from outgate.protocols.ssh.commands import parse_command
from outgate.protocols.ssh.patterns import CommandPattern, suggest_pattern
from outgate.reasons import ActionRefusedError
from outgate.token_formats import TOKEN_PREFIXES
from tests.fuzz.registry import decode_text, register_target, split_fields

SEPARATOR = b"\xff\xff"


def hash_object(object_type, content):
    header = b"%b %d\0" % (object_type.name.lower().encode(), len(content))
    return hashlib.sha1(header + content, usedforsecurity=False).digest()


def encode_pack(entries):
    """Each of `entries` is a type and its content. That of a delta starts with its base's id."""
    pack = b"PACK\0\0\0\2" + len(entries).to_bytes(4)
    for object_type, data in entries:
        base, content = (data[:20], data[20:]) if object_type is ObjectType.REF_DELTA else (b"", data)
        size = len(content)
        pack += bytes([128 | object_type << 4 | size & 15, 128 | size >> 4 & 127, size >> 11]) + base
        pack += zlib.compress(content, 0)
    return pack + bytes(20)


def build_entries(data):
    """Return the objects that `data` describes, with valid ids so that a mutation reaches the parser of each."""
    blob, delta, tree, commit = [*data.split(SEPARATOR, 3), b"", b"", b""][:4]
    blob_id = hash_object(ObjectType.BLOB, blob)
    tree = tree.replace(b"@", blob_id)
    commit = commit.replace(b"@", hash_object(ObjectType.TREE, tree).hex().encode())
    types = ObjectType.BLOB, ObjectType.REF_DELTA, ObjectType.TREE, ObjectType.COMMIT
    return list(zip(types, (blob, blob_id + delta, tree, commit), strict=True))


def inspect_pack(pack, commit_id):
    """Any pack yields a report and evidence. The server has no refs."""
    store = ObjectStore(40, lambda: None)

    def request_refs(request):
        if request is not None:
            raise InspectionError("the server has no objects")
        return lambda offset, size: b"0000"[offset : offset + size]

    update = RefUpdate("refs/heads/a", "0" * 40, commit_id.hex())
    inspection = PushInspection([update], store, Remote(request_refs, EmptySpool, store), lambda _: TOKEN_PREFIXES)
    end_offset = inspection.read_pack(lambda offset, size: pack[offset : offset + size], 0)
    report = inspection.create_report(lambda _: False)
    assert report.error or (end_offset <= len(pack) and update.ref in report.refs)
    with suppress(InspectionError):
        render_evidence(inspection)
    return report


class EmptySpool:
    def append(self, data):
        pass

    def read_at(self, offset, size):
        return b""


OBJECTS = SEPARATOR.join([b"text\n", b"\5\7\x90\5\2ab", b"100644 Jenkinsfile\0@", b"tree @\nauthor a\n\nmessage\n"])
COMMIT_ID = hash_object(*build_entries(OBJECTS)[-1])
assert inspect_pack(encode_pack(build_entries(OBJECTS)), COMMIT_ID).refs["refs/heads/a"].paths == {"Jenkinsfile"}


@register_target(encode_pack(build_entries(OBJECTS)))
def git_pack(data):
    inspect_pack(data, COMMIT_ID)


@register_target(OBJECTS)
def git_objects(data):
    entries = build_entries(data)
    inspect_pack(encode_pack(entries), hash_object(*entries[-1]))


@register_target(
    "tail [-f|-n *] /var/log/**\ntail -fn5 /var/log/a",
    "find /a *\nsudo find /a -delete",
    "ps [-o (pid,cmd)]\nps -opid:9,cmd=",
)
def command_pattern(data):
    """What a pattern permits, it also denies. One that names no option permits none."""
    text, command = map(decode_text, split_fields(data, 2))
    try:
        pattern, parsed = CommandPattern(text), parse_command(command)
    except ValueError, ActionRefusedError:
        return
    may_match = pattern.may_match(parsed)
    if pattern.matches(parsed):
        assert may_match
        assert "-" in text or not any(word.startswith("-") for word in parsed.words)


@register_target("cat /var/log/*.log 2>&1 | grep -e 'a b' 2>/dev/null | head -5")
def pipeline(data):
    """Each stage survives quoting, as shlex reads it too, and matches the pattern that a refusal suggests."""
    for words in tokenizer.split_pipeline(decode_text(data)) or ():
        text = tokenizer.join_words(words)
        [parsed_words] = tokenizer.split_pipeline(text)
        assert shlex.split(text) == [word.replace(tokenizer.WILDCARD, "*") for word in parsed_words]
        if tokenizer.WILDCARD not in "".join(words):
            assert parsed_words == words
            with suppress(ActionRefusedError):
                assert CommandPattern(suggest_pattern(words)).matches(parse_command(text))


def encode_field(number, value):
    return bytes([number << 3 | 2, len(value)]) + value


def encode_object(api_version, kind, content):
    return b"k8s\0" + encode_field(1, encode_field(1, api_version) + encode_field(2, kind)) + encode_field(2, content)


METADATA = encode_field(1, encode_field(1, b"web") + encode_field(8, b"\x08\x01"))
PORT = encode_field(1, b"\x18\x50" + encode_field(4, b"\x08\x00\x10\x50"))


@register_target(
    encode_object(b"v1", b"Service", METADATA + encode_field(2, PORT)),
    encode_object(b"apps/v1", b"Deployment", METADATA + encode_field(2, b"\x08\x03")),
    encode_object(b"v1", b"Secret", METADATA + encode_field(2, encode_field(1, b"a") + encode_field(2, b"\xff"))),
)
def kubernetes_protobuf(data):
    try:
        document = decode_object(data)
    except ValueError:
        return
    json.dumps(document)
    format_diff(list(find_changes(None, document)), is_secret=False)
