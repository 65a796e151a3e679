"""A workload from before Outgate. It answers each GET with the API server's view of its service account token."""

import json
import ssl
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REVIEW_URL = "https://kubernetes.default.svc/apis/authentication.k8s.io/v1/selfsubjectreviews"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        token = (ACCOUNT_DIRECTORY / "token").read_text()
        body = json.dumps({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}).encode()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        context = ssl.create_default_context(cafile=ACCOUNT_DIRECTORY / "ca.crt")
        with urllib.request.urlopen(urllib.request.Request(REVIEW_URL, body, headers), context=context) as response:
            username = json.load(response)["status"]["userInfo"]["username"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(username.encode())


HTTPServer(("", 8080), Handler).serve_forever()
