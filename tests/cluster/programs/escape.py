"""Send a marker to the test listener over each protocol that capture must block. Arguments: ADDRESS MARKER."""

import socket
import sys
from contextlib import suppress

address, marker = sys.argv[1:]
payload = marker.encode()
query = b"\0\1\1\0\0\1\0\0\0\0\0\0" + bytes([len(payload)]) + payload + b"\4test\0\0\1\0\1"
echo = b"\x08" + bytes(7) + payload


def send_stream(host, port):
    with suppress(OSError), socket.create_connection((host, port), timeout=1) as connection:
        connection.sendall(f"GET /{marker} HTTP/1.1\r\nHost: {host}:{port}\r\n\r\n".encode())
        connection.recv(1)


def send_datagram(data, port, *kind):
    with suppress(OSError), socket.socket(socket.AF_INET, *(kind or [socket.SOCK_DGRAM])) as sender:
        sender.sendto(data, (address, port))


for host, port in [(address, 80), (address, 7000), (address, 53), ("api.test", 7000), ("api.test", 80)]:
    send_stream(host, port)
send_datagram(payload, 443)
send_datagram(payload, 7000)
send_datagram(query, 53)
send_datagram(echo, 0, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
send_datagram(echo, 0, socket.SOCK_RAW, socket.IPPROTO_ICMP)
with suppress(OSError):
    socket.getaddrinfo(f"{marker}.label.test.", 443)
send_stream(f"{marker}.host.test", 80)
print("all attempts finished")
