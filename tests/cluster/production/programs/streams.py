"""Read an unbounded download, WebSocket and SSH command. Arguments: HTTP-HOST SSH-HOST.

Prints the first bytes of each stream once all are open, and then the time of each stream's last data.
"""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

web, ssh = sys.argv[1:]
UPGRADE = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
UPGRADE += "Sec-WebSocket-Key: b3V0Z2F0ZS1zdHJlYW1zLg==\r\n"


def open_stream(headers):
    connection = socket.create_connection((web, 8080))
    connection.sendall(f"GET /stream HTTP/1.1\r\nHost: {web}:8080\r\n{headers}\r\n".encode())
    return connection.makefile("rb")


def get_last_tick_time(stream):
    last = 0
    with suppress(ConnectionError):
        for line in stream:
            last = time.time() if b"tick" in line else last
    return last


command = subprocess.Popen(["ssh", "-n", f"deploy@{ssh}", "sh /files/tick"], stdout=subprocess.PIPE)
streams = {"ssh": command.stdout, "download": open_stream(""), "websocket": open_stream(UPGRADE)}
print(json.dumps({name: stream.readline().decode()[:12] for name, stream in streams.items()}))
with ThreadPoolExecutor(3) as pool:
    print(json.dumps(dict(zip(streams, pool.map(get_last_tick_time, streams.values()), strict=True))))
