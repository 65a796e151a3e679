"""The `ProxyCommand` of the ssh wrapper: `ssh_connect.py PROXY_PORT HOST PORT`.

It opens a CONNECT tunnel to the sidecar, passes the socket to ssh and exits. It runs for every connection, so it
imports no Outgate module and uses `_socket`: importing `socket` takes longer than interpreter startup.
"""

import _socket
import sys


def main(proxy_port: str, host: str, port: str) -> None:
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    tunnel = _socket.socket()
    tunnel.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    tunnel.connect((b"127.0.0.1", int(proxy_port)))
    tunnel.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
    head = b""
    # Read single bytes, because the data after the response head belongs to ssh.
    while not head.endswith(b"\r\n\r\n") and (byte := tunnel.recv(1)):
        head += byte
    if head[9:12] != b"200":
        raise ConnectionError(f"the sidecar refused the tunnel: {tunnel.recv(4096).decode(errors='replace')}")
    descriptor = tunnel.fileno().to_bytes(4, sys.byteorder)
    _socket.socket(fileno=1).sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"outgate: {error}")
