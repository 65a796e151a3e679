"""Production dependencies: PostgreSQL, an SSH server, an automated approver, Slack and an identity provider.

The last two run in the test process. An SSH tunnel connects them, and the browser, to the cluster.
"""

import re
import shlex
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import asyncssh
from anyio.from_thread import start_blocking_portal
from yarl import URL

from tests.cluster.cluster import Namespace, Pod, make_manifest
from tests.cluster.external_services import SYSTEM_NAMESPACE, make_server_manifests
from tests.support.prerequisites import require_program, reserve_port
from tests.support.review_browser import IdentityProvider
from tests.support.review_channels import FakeSlack
from tests.support.sshd import export_public_key
from tests.support.vault import VaultServer

HERE = Path(__file__).parent
NAMESPACE = "outgate-test-services"
BASTION, ROBOT = (f"{name}.{NAMESPACE}.svc.cluster.local" for name in ("bastion", "robot"))
REVIEW = f"outgate-review.{SYSTEM_NAMESPACE}.svc"
# The approver name that `ExternalServices.send_decision` uses, and the same user's Slack id.
ON_CALL, ON_CALL_IN_SLACK = "on-call@example.com", "U0ONCALL"

_SSHD = f"""
HostKey /tmp/host_key
TrustedUserCAKeys /files/user_ca
AuthorizedKeysFile /files/keys_of_%u
StrictModes no
PasswordAuthentication no
GatewayPorts yes
PermitOpen {REVIEW}:80 {BASTION}:*
"""
_POSTGRES = """
test -d /data/db || initdb --no-sync --auth=trust -U postgres /data/db
echo host all all all trust >/data/db/pg_hba.conf
rm -f /data/db/postmaster.pid
exec postgres -D /data/db -h 0.0.0.0 -k /tmp
"""
_SSH_ENGINE = """
vault secrets enable -path=ssh-client ssh >&2
vault write ssh-client/roles/deploy key_type=ca allow_user_certificates=true allowed_users=deploy \
  allow_user_key_ids=true max_ttl=5m >&2
vault write -field=public_key ssh-client/config/ca generate_signing_key=true key_type=ed25519
"""


def make_python_command(name, *arguments):
    return ["python3", "-uc", (HERE / f"programs/{name}.py").read_text(), *arguments]


class ProductionServices(Namespace):
    """The services' namespace.

    `run` calls a coroutine function on the event loop of Slack and the identity provider.
    """

    def __init__(self, cluster, portal):
        super().__init__(cluster, NAMESPACE)
        self.portal, self.run = portal, portal.call
        self.bastion, self.robot, self.postgres = (Pod(self, name) for name in ("bastion", "robot", "postgres"))
        self._host_key, self._root_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
        self.image = cluster.build_image("tools", HERE)

    def make_ssh_rule(self, name, *commands, **fields):
        """Return an SSH rule for the bastion that uses the credential `deploy`."""
        target = {"hosts": [BASTION], "users": ["deploy"], "hostKeys": [export_public_key(self._host_key)]}
        return {"name": name, "credential": "deploy", "commands": commands, "class": "read", **target, **fields}

    def start(self, external):
        files = {
            "sshd_config": _SSHD,
            "host_key": self._host_key.export_private_key().decode(),
            "keys_of_root": export_public_key(self._root_key),
            "user_ca": external.run_vault_script(_SSH_ENGINE),
            "tick": "while echo tick; do sleep 0.05; done",
            "webhook": external.webhook_secret,
        }
        sshd = "install -m600 /files/host_key /tmp/; exec /usr/sbin/sshd -D -e -f /files/sshd_config"
        bastion, service = make_server_manifests("bastion", self.image, 22, ["sh", "-ec", sshd])
        # A headless Service exposes every port of the pod.
        service["spec"]["clusterIP"] = "None"
        # Without a CPU request, PostgreSQL is starved while other pods start.
        fields = {"securityContext": {"runAsUser": 65534}, "resources": {"requests": {"cpu": "250m"}}}
        postgres = make_server_manifests("postgres", self.image, 5432, ["sh", "-ec", _POSTGRES], **fields)
        postgres[0]["spec"]["volumes"].append({"name": "data", "emptyDir": {}})
        postgres[0]["spec"]["containers"][0]["volumeMounts"].append({"name": "data", "mountPath": "/data"})
        robot = ["/opt/outgate/bin/python3", *make_python_command("robot", f"http://{REVIEW}/v1/channels/robot")[1:]]
        self.apply(make_manifest("Namespace", NAMESPACE, labels={"outgate.dev/test": "true"}))
        self.kubectl("wait", "serviceaccount/default", "--for=create")
        self.apply(
            make_manifest("Secret", "files", stringData=files),
            *(bastion, service, *postgres),
            *make_server_manifests("robot", self.cluster.images["outgate"], 8080, robot),
        )

    @contextmanager
    def open_tunnel(self, directory, *urls):
        """Forward the port of each loopback URL in `urls` from the same port on the SSH server."""
        (directory / "key").touch(0o600)
        self._root_key.write_private_key(directory / "key")
        (directory / "known_hosts").write_text(f"bastion {export_public_key(self._host_key)}\n")
        exec_arguments = (
            "exec",
            "-i",
            "-n",
            NAMESPACE,
            "bastion",
            "--",
            "/usr/sbin/sshd",
            "-ief",
            "/files/sshd_config",
        )
        proxy, review = reserve_port(), reserve_port()
        self.proxy, self.review = f"socks5://127.0.0.1:{proxy}", f"http://127.0.0.1:{review}"
        command = [
            *(
                require_program("ssh"),
                "-F/dev/null",
                f"-i{directory}/key",
                f"-oUserKnownHostsFile={directory}/known_hosts",
            ),
            f"-oProxyCommand={shlex.join([*self.cluster._prefix, require_program('kubectl'), *exec_arguments])}",
            *("-oExitOnForwardFailure=yes", f"-D127.0.0.1:{proxy}", f"-L127.0.0.1:{review}:{REVIEW}:80"),
            *(f"-R{URL(url).port}:127.0.0.1:{URL(url).port}" for url in urls),
            *("root@bastion", "echo open; cat"),
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ssh:
            try:
                assert ssh.stdout.readline() == b"open\n"
                yield
            finally:
                ssh.terminate()

    def upgrade_release(self, release, oidc):
        slack, oidc = self.slack.settings["slack"], dict(oidc)
        secret_data = {"url": f"postgresql://postgres@postgres.{NAMESPACE}.svc/postgres?sslmode=disable"}
        for settings, field in ((slack, "tokenFile"), (slack, "signingSecretFile"), (oidc, "clientSecretFile")):
            secret_data[field], settings[field] = Path(settings[field]).read_text(), f"/secrets/services/{field}"
        release.apply(make_manifest("Secret", "services", stringData=secret_data))
        robot = {"url": f"http://{ROBOT}:8080/cards", "secretFile": "/secrets/on-call/secret"}
        values = release.values["review"]
        values["secrets"].append("services")
        values["channels"] += [{"name": "chat", "slack": slack}, {"name": "robot", "webhook": robot}]
        values |= {"database": {"secret": "services"}, "url": f"http://{REVIEW}", "oidc": oidc}
        values |= {
            "users": [{"kind": "Group", "name": "sre"}],
            "people": [{"name": ON_CALL, "slack": ON_CALL_IN_SLACK}],
        }
        release.helm("upgrade")


@contextmanager
def start_production_services(cluster, external, release, directory):
    with start_blocking_portal() as portal, ExitStack() as stack:

        def enter_async_context(manager):
            return stack.enter_context(portal.wrap_async_context_manager(manager))

        services = ProductionServices(cluster, portal)
        services.start(external)
        services.slack = enter_async_context(FakeSlack(directory, BASTION))
        provider = enter_async_context(IdentityProvider(VaultServer(), f"http://{REVIEW}", directory, BASTION))
        provider.enroll_user("alice", "sre")
        services.wait("pods", "--all")
        services.upgrade_release(release, provider.settings)
        stack.enter_context(services.open_tunnel(directory, services.slack.url, provider.settings["issuer"]))
        release.wait_for_rollout()
        yield services


@contextmanager
def seal_vault(external):
    key = re.search(r"Unseal Key: (\S+)", Pod(external.namespace, "vault").read_log())[1]
    external.run_vault_script("vault operator seal")
    try:
        yield
    finally:
        external.run_vault_script(f"vault operator unseal {key}")
