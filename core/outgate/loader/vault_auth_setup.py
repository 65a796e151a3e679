"""Generates the commands that set up Vault's Kubernetes auth method for a cluster."""

import shlex

from outgate.model.credentials import VaultLogin

# In the cluster, Vault reviews tokens with its own pod's token and CA. Its Helm chart grants that by default.
_IN_CLUSTER_COMMANDS = "vault write {config} kubernetes_host=https://kubernetes.default.svc\n"

# Outside it, Vault would otherwise review a token with that token itself, whose audience the API server refuses.
_EXTERNAL_COMMANDS = """\
kubectl apply -f - <<'END'
apiVersion: v1
kind: List
items:
  - {{apiVersion: v1, kind: ServiceAccount, metadata: {{name: {name}, namespace: kube-system}}}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {{name: {name}}}
    roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}}
    subjects: [{{kind: ServiceAccount, name: {name}, namespace: kube-system}}]
  - apiVersion: v1
    kind: Secret
    type: kubernetes.io/service-account-token
    metadata: {{name: {name}, namespace: kube-system, annotations: {{kubernetes.io/service-account.name: {name}}}}}
END
secret="-n kube-system secret/{name}"
kubectl wait $secret --for=jsonpath={{.data.token}}
host=$(kubectl config view --minify -o 'jsonpath={{.clusters[0].cluster.server}}')
ca=$(kubectl get $secret -o 'go-template={{{{index .data "ca.crt" | base64decode}}}}')
token=$(kubectl get $secret -o 'go-template={{{{.data.token | base64decode}}}}')
printf %s "$token" | vault write {config} \\
  kubernetes_host="$host" kubernetes_ca_cert="$ca" disable_local_ca_jwt=true token_reviewer_jwt=-
"""
_REVIEWER_NAME = "outgate-vault-reviewer"


def format_auth_setup(login: VaultLogin, *, is_external: bool) -> str:
    """Return shell commands that enable and configure `login`'s auth mount, unless it has a configuration already."""
    options = [f"-namespace={login.namespace}"] if login.namespace else []
    config = shlex.join([*options, f"auth/{login.auth_mount}/config"])
    return (
        "# Other workloads may log in at this mount, so an existing configuration is kept.\n"
        f"if ! vault read {config} >/dev/null 2>&1; then\n"
        f"vault read {shlex.join([*options, f'sys/auth/{login.auth_mount}/tune'])} >/dev/null 2>&1 ||\n"
        f"  vault auth enable {shlex.join([*options, f'-path={login.auth_mount}'])} kubernetes\n"
        f"{(_EXTERNAL_COMMANDS if is_external else _IN_CLUSTER_COMMANDS).format(config=config, name=_REVIEWER_NAME)}"
        "fi\n"
    )
