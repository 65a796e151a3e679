"""The files and environment variables that make unmodified clients trust the sidecar.

Reference: Pods / Trust files and variables

Every container mounts these files read-only at `/var/run/outgate/trust`. The CA survives a restart of the sidecar.

- `ca-bundle.pem` has the pod's CA and then the public CAs. It is named by `SSL_CERT_FILE`, `CURL_CA_BUNDLE`,
  `REQUESTS_CA_BUNDLE`, `PIP_CERT`, `HTTPLIB2_CA_CERTS`, `GIT_SSL_CAINFO`, `NODE_EXTRA_CA_CERTS`, `npm_config_cafile`,
  `DENO_CERT`, `CARGO_HTTP_CAINFO`, `AWS_CA_BUNDLE`, `CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE`,
  `GRPC_DEFAULT_SSL_ROOTS_FILE_PATH` and `NIX_SSL_CERT_FILE`, which replace the pod's own values.
- `truststore.p12` is the same for Java. It is appended to `JAVA_TOOL_OPTIONS`, or set in `_JAVA_OPTIONS` if the former
  may come from a ConfigMap or a Secret.
- `apt.conf` (`APT_CONFIG`) and `wgetrc` (`SYSTEM_WGETRC`) name the bundle. The first also keeps apt from changing user.
- `ssh_known_hosts` has the sidecar's host key for every host. It is mounted at `/etc/ssh/ssh_known_hosts`, except in a
  debug container or one that mounts that path itself.

Admission also sets `AWS_EC2_METADATA_DISABLED`, since no rule can reach that service.
"""

from outgate.model.spec import Spec

# The pod's CA, then the public CAs, which are needed for hosts that a `tcp` rule passes through.
CA_BUNDLE_FILE = "ca-bundle.pem"
JAVA_TRUSTSTORE_FILE = "truststore.p12"
APT_CONFIG_FILE = "apt.conf"
WGET_CONFIG_FILE = "wgetrc"
KNOWN_HOSTS_FILE = "ssh_known_hosts"
# Replacements for the service account directory: with a placeholder token, and with a link to the workload's own.
PLACEHOLDER_ACCOUNT_DIR = "serviceaccount"
AUDITED_ACCOUNT_DIR = "serviceaccount-audit"
AUDITED_TOKEN_MOUNT = "/var/run/outgate/serviceaccount"
# Admission projects these beside the sidecar's tokens.
NAMESPACE_FILE = "namespace"
CLUSTER_CA_FILE = "cluster-ca.crt"
CHROMIUM_POLICY_FILE = "chromium-policy.json"

# The paths of the files that no variable can name. In a pod, each is mounted there.
FILES_BY_MOUNT_PATH = {
    "/etc/ssh/ssh_known_hosts": KNOWN_HOSTS_FILE,
    **{
        f"/etc/{browser}/policies/managed/outgate.json": CHROMIUM_POLICY_FILE
        for browser in ("chromium", "opt/chrome", "opt/chrome_for_testing")
    },
}

_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "HTTPLIB2_CA_CERTS",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",
    "DENO_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NIX_SSL_CERT_FILE",
)


def get_replaced_variables(spec: Spec, trust_dir: str) -> dict[str, str]:
    """Return the variables that override the agent's own values."""
    return {
        **dict.fromkeys(_BUNDLE_VARIABLES, f"{trust_dir}/{CA_BUNDLE_FILE}"),
        "APT_CONFIG": f"{trust_dir}/{APT_CONFIG_FILE}",
        "SYSTEM_WGETRC": f"{trust_dir}/{WGET_CONFIG_FILE}",
        # No rule can reach the metadata service, and AWS clients would fill the records with retries.
        "AWS_EC2_METADATA_DISABLED": "true",
        **{
            name: value
            for credential in spec.credentials
            for name, value in credential.get_placeholder_variables().items()
        },
    }


def get_extended_variables(trust_dir: str) -> dict[str, str]:
    """Return the variables that are appended, after a space, to the agent's own values."""
    return {"JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={trust_dir}/{JAVA_TRUSTSTORE_FILE}"}
