"""Each peer as a single-core reverse proxy that adds one header, reuses upstream connections and logs each request."""

import json
import os
import sys
from pathlib import Path

from tests.support.pod_network import EXTERNAL_ADDRESS
from tests.support.prerequisites import require_program

HOST = "api.test"


def configure_squid(directory: Path, port: int, identity: Path, ca: Path, secret: str) -> list[str]:
    (directory / "squid.conf").write_text(f"""
        https_port 127.0.0.1:{port} accel tls-cert={identity} defaultsite={HOST} vport=443
        cache_peer {EXTERNAL_ADDRESS} parent 443 0 no-query no-digest originserver tls tls-cafile={ca} ssldomain={HOST}
        acl allowed dstdomain -n {HOST}
        http_access allow allowed
        never_direct allow all
        request_header_add Authorization "Bearer {secret}" allowed
        cache deny all
        cache_mem 0 MB
        read_ahead_gap 256 KB
        client_request_buffer_max_size 32 MB
        access_log daemon:{directory}/access.log squid
        cache_log {directory}/cache.log
        pid_filename none
        pinger_enable off
        visible_hostname bench
        max_filedescriptors 4096
    """)
    return [require_program("squid"), "-N", "-n", "bench", "-f", str(directory / "squid.conf")]


def configure_traefik(directory: Path, port: int, identity: Path, ca: Path, secret: str) -> list[str]:
    balancer = {"servers": [{"url": f"https://{EXTERNAL_ADDRESS}"}], "serversTransport": "kept"}
    routes = {
        "http": {
            "routers": {"api": {"rule": "PathPrefix(`/`)", "service": "api", "middlewares": ["key"], "tls": {}}},
            "middlewares": {"key": {"headers": {"customRequestHeaders": {"Authorization": f"Bearer {secret}"}}}},
            "services": {"api": {"loadBalancer": balancer}},
            "serversTransports": {
                "kept": {"serverName": HOST, "rootCAs": [str(ca)], "maxIdleConnsPerHost": 256, "disableHTTP2": True}
            },
        },
        "tls": {"stores": {"default": {"defaultCertificate": {"certFile": str(identity), "keyFile": str(identity)}}}},
    }
    (directory / "routes.yaml").write_text(json.dumps(routes))
    return [
        *("env", "GOMAXPROCS=1", require_program("traefik"), f"--entrypoints.tls.address=127.0.0.1:{port}"),
        *(f"--providers.file.filename={directory}/routes.yaml", "--global.checknewversion=false"),
        *(f"--accesslog.filepath={directory}/access.log", "--accesslog.bufferingsize=100"),
    ]


def configure_mitmproxy(directory: Path, port: int, identity: Path, ca: Path, secret: str) -> list[str]:
    options = {"confdir": directory, "ssl_verify_upstream_trusted_ca": ca, "stream_large_bodies": "64k"}
    return [
        *(
            require_program("mitmdump"),
            "--quiet",
            f"--mode=reverse:https://{HOST}@127.0.0.1:{port}",
            f"--certs={identity}",
        ),
        f"--modify-headers=|~q|Authorization|Bearer {secret}",
        *(f"--set={name}={value}" for name, value in options.items()),
    ]


def configure_nginx(directory: Path, port: int, identity: Path, ca: Path, secret: str) -> list[str]:
    return make_nginx_command(
        directory,
        f"""
        access_log {directory}/access.log combined buffer=64k;
        upstream api {{ server {EXTERNAL_ADDRESS}:443; keepalive 256; keepalive_requests 100000000; }}
        server {{
            listen 127.0.0.1:{port} ssl http2; ssl_certificate {identity}; ssl_certificate_key {identity};
            location / {{
                proxy_pass https://api; proxy_http_version 1.1; proxy_set_header Connection "";
                proxy_set_header Authorization "Bearer {secret}"; proxy_max_temp_file_size 0;
                proxy_request_buffering off; proxy_buffers 8 64k;
                proxy_ssl_protocols TLSv1.3;
                proxy_ssl_verify on; proxy_ssl_name {HOST}; proxy_ssl_trusted_certificate {ca};
            }}
        }}""",
    )


def configure_nono(directory: Path, port: int, identity: Path, ca: Path, secret: str) -> list[str]:
    """Unlike the other peers, nono is a forward proxy that intercepts TLS."""
    script = Path(__file__).with_name("nono.py")
    return [os.environ["NONO_PYTHON"], "-P", *map(str, (script, directory, port, HOST, ca, secret))]


def configure_bare_relay(
    directory: Path, port: int, identity: Path, ca: Path, secret: str, upstream_port: int = 443
) -> list[str]:
    script = Path(__file__).with_name("bare.py")
    return [sys.executable, *map(str, (script, port, identity, EXTERNAL_ADDRESS, upstream_port, HOST, ca, secret))]


def make_nginx_command(directory: Path, http: str) -> list[str]:
    temporary = " ".join(
        f"{kind}_temp_path {directory};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {directory}/pid; events {{ worker_connections 16000; }}
        http {{ {temporary} ssl_protocols TLSv1.3; keepalive_requests 100000000; client_max_body_size 0; {http} }}
    """)
    return [require_program("nginx"), "-e", "stderr", "-c", str(directory / "nginx.conf")]


BARE = "Bare Python"
NONO = "nono"
PEERS = {
    "nginx": configure_nginx,
    BARE: configure_bare_relay,
    "Squid": configure_squid,
    "Traefik": configure_traefik,
    "mitmproxy": configure_mitmproxy,
}
