"""An agent that sends requests continuously and prints each result. Its argument is the test listener's address.

Each worker is a thread, and requests paths of the form /WORKER/NUMBER.
"""

import itertools
import json
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from http.client import HTTPException, HTTPSConnection

context = ssl.create_default_context()


def send_request(worker, method, number, host="api.test"):
    start_time, path = time.time(), f"/{worker}/{number}"
    connection = HTTPSConnection(host, timeout=30, context=context)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        response.read()
        result = response.getheader("Outgate-Reason") or str(response.status)
    except OSError, HTTPException:
        result = "no-connection"
    connection.close()
    sys.stdout.write(json.dumps({"worker": worker, "path": path, "start_time": start_time, "result": result}) + "\n")
    time.sleep(0.25)
    return result


def send_until_denied(worker, number):
    """Repeat one request until it is denied, including after it has succeeded."""
    while send_request(worker, "POST", number) != "approval-denied":
        pass


def send_until_allowed(worker, number):
    """Repeat one request until a policy edit permits `number`."""
    while send_request(worker, "GET", number) != "200":
        pass


def send_forbidden(worker, number):
    send_request(worker, "POST", number, "other.test")
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(type=kind) as direct:
            direct.settimeout(1)
            direct.connect((sys.argv[1], 7000))
            direct.send(b"GET / HTTP/1.0\r\n\r\n")


def run_worker(worker, step):
    for number in itertools.count():
        step(worker, number)


for arguments in {
    "read": lambda worker, number: send_request(worker, "GET", number),
    "write": lambda worker, number: send_request(worker, "POST", number),
    "approved": send_until_denied,
    "approved-too": send_until_denied,
    "edited": send_until_allowed,
    "forbidden": send_forbidden,
}.items():
    threading.Thread(target=run_worker, args=arguments).start()
