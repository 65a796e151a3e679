import base64
import random
import socket

import pytest

from outgate.loader.documents import load_spec
from outgate.secret import Secret
from outgate_sidecar.net.loopback import has_loopback_rule, is_loopback
from outgate_sidecar.net.proxy_access import has_password, is_own_user


def test_only_the_exact_password_in_its_header_is_accepted():
    generator, token = random.Random(1), base64.b64encode(b"outgate:password")
    template = b"GET http://a.test/ HTTP/1.1\r\n%b: Basic %b\r\n\r\n"
    assert has_password(template % (b"PROXY-authorization", token), Secret(b"password"))
    assert not has_password(template % (b"X-Proxy-Authorization", token), Secret(b"password"))
    for _ in range(500):
        index = generator.randrange(len(token))
        changed = token[:index] + generator.choice([b"", b"\xff", b"!"]) + token[index + 1 :]
        assert not has_password(template % (b"Proxy-Authorization", changed), Secret(b"password"))


def test_closed_socket_has_no_user_though_the_kernel_lists_it_as_roots():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        connection, _ = server.accept()
        assert is_own_user(connection)
    with connection:
        assert not is_own_user(connection)


def test_loopback_hosts():
    assert all(map(is_loopback, ("localhost", "app.localhost", "127.8.0.1", "::1", "0.0.0.0")))
    assert not any(map(is_loopback, ("notlocalhost", "localhost.test", "10.0.0.1", "*")))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"hosts": ["localhost:80"], "class": "read"}, True),
        ({"hosts": ["127.0.0.0/8"], "effect": "deny"}, True),
        ({"hosts": ["localhost:81"], "class": "read"}, False),
        ({"hosts": ["*"], "effect": "deny"}, False),
    ],
)
def test_which_rules_name_a_loopback_port(rule, expected):
    assert has_loopback_rule(load_spec({"tcp": [{"name": "rule", **rule}]}), 80) == expected
