"""A mutating webhook like EKS's pod identity webhook. It also runs as a pod's program, so it needs only the stdlib."""

import json
import ssl
import sys
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN_VOLUME = {
    "name": "aws-iam-token",
    "projected": {"sources": [{"serviceAccountToken": {"audience": "sts.amazonaws.com", "path": "token"}}]},
}


class IdentityWebhook(BaseHTTPRequestHandler):
    """Adds a role and a token to each container that the pod's annotation does not list, as EKS documents it."""

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        metadata, spec = request["object"]["metadata"], request["object"]["spec"]
        skipped_names = metadata.get("annotations", {}).get("eks.amazonaws.com/skip-containers", "").split(",")
        if not any(volume["name"] == TOKEN_VOLUME["name"] for volume in spec.get("volumes", ())):
            spec["volumes"] = [TOKEN_VOLUME, *spec.get("volumes", ())]
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            if container["name"] not in skipped_names and "AWS_ROLE_ARN" not in str(container):
                container.setdefault("env", []).append({"name": "AWS_ROLE_ARN", "value": "arn:aws:iam::1:role/agent"})
                container.setdefault("volumeMounts", []).append({"name": TOKEN_VOLUME["name"], "mountPath": "/token"})
        patch = b64encode(json.dumps([{"op": "replace", "path": "/spec", "value": spec}]).encode()).decode()
        review["response"] = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := json.dumps(review).encode())))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[1])
    server = ThreadingHTTPServer(("", 443), IdentityWebhook)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
