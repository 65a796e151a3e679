"""nono as a peer: one route that intercepts TLS and adds a credential. Runs in a virtual environment of its own.

Arguments: DIRECTORY PORT HOST CA SECRET. Writes curl's options for this proxy to DIRECTORY/curlrc.
"""

import os
import signal
import sys
from pathlib import Path

from nono_py import ProxyConfig, RouteConfig, start_proxy

directory, port, host, ca, os.environ["API_SECRET"] = sys.argv[1:]
route = RouteConfig(
    "api", f"https://{host}", "env://API_SECRET", credential_format="Bearer {}", env_var="API_KEY", tls_ca=ca
)
proxy = start_proxy(ProxyConfig([host], [route], bind_port=int(port), intercept_ca_dir=directory))
variables = proxy.env_vars()
Path(directory, "curlrc").write_text(f"proxy = {variables['HTTPS_PROXY']}\ncacert = {variables['CURL_CA_BUNDLE']}\n")
signal.pause()
