import json
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml
from click.testing import CliRunner

from outgate.loader.documents import load_spec
from outgate.pod import ServiceEndpoint
from outgate_cli.main import main
from outgate_sidecar.credentials.diagnostics import check_vault
from tests.support.credentials import (
    CredentialClient,
    build_credential_spec,
    create_pod_backend,
    generate_unique_name,
    get_secret_path,
)
from tests.support.prerequisites import require_program
from tests.support.vault import kubernetes_fixture, vault_fixture  # noqa: F401


def invoke_vault_policy(spec, *options, namespace="default"):
    metadata = {"name": "agent"} | ({"namespace": namespace} if namespace else {})
    text = yaml.safe_dump(
        {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": metadata, "spec": spec}
    )
    return CliRunner().invoke(main, ["vault-policy", "-f", "-", *options], input=text)


async def test_script_applies_unmodified_and_grants_minimal_capabilities(vault, kubernetes):
    spec = build_credential_spec(path=f"{generate_unique_name()}/café key")
    vault.put_secret(get_secret_path(spec), token="the-secret")
    odd = build_credential_spec(
        mount="pki", path="issue/a", dynamic={"parameters": {"name": '${a} {{b}} "$(c)"\nEND\n'}}
    )
    spec["credentials"].append(odd["credentials"][0] | {"name": "odd"})
    subprocess.run(
        ["sh"], input=invoke_vault_policy(spec).stdout.encode(), env=vault.environment, check=True, capture_output=True
    )

    client = CredentialClient(create_pod_backend(vault, kubernetes, spec), spec)
    assert await client.get_authorization() == "Bearer the-secret"
    await client.grant_cache.close()

    role = spec["vault"]["role"]
    with pytest.raises(httpx.HTTPStatusError, match="aud"):
        vault.write(
            "auth/kubernetes/login", role=role, jwt=kubernetes.issue_jwt(role, "https://kubernetes.default.svc")
        )
    auth = vault.write("auth/kubernetes/login", role=role, jwt=kubernetes.issue_jwt(role))["auth"]
    assert auth["policies"] == [f"outgate-{role}"]
    expected = {
        f"kv/data/{get_secret_path(spec)}": ["read"],
        f"kv/data/{get_secret_path(spec)}2": ["deny"],
        f"kv/metadata/{get_secret_path(spec)}": ["deny"],
        "pki/issue/a": ["update"],
        "auth/token/create": ["deny"],
        "cubbyhole/a": ["deny"],
    }
    assert vault.write("sys/capabilities", token=auth["client_token"], paths=list(expected))["data"] == expected


def test_hcl_is_the_vault_policy_alone():
    result = invoke_vault_policy(build_credential_spec(path="a", kvVersion=1), "--format", "hcl")
    assert result.stdout.endswith('path "kv/a" {\n  capabilities = ["read"]\n}\n')
    assert "vault " not in result.stdout


@pytest.mark.parametrize(
    ("login", "secret", "vault_namespace", "path"),
    [
        (None, "team", "", "team/kv/data/a"),
        ("org", None, "org", "kv/data/a"),
        ("org", "org/team", "org", "team/kv/data/a"),
        ("org", "organ", "organ", "kv/data/a"),
    ],
)
def test_a_path_is_permitted_in_a_vault_namespace_that_reaches_it(login, secret, vault_namespace, path):
    spec = build_credential_spec(path="a", namespace=secret)
    spec["vault"] |= {"namespace": login} if login else {}
    output = json.loads(invoke_vault_policy(spec, "--format", "json").stdout)
    assert [
        vault_policy["namespace"] for vault_policy in output["policies"] if f'path "{path}"' in vault_policy["policy"]
    ] == [vault_namespace]
    assert output["role"]["namespace"] == (login or "")
    assert (f"vault policy write -namespace={vault_namespace} " in invoke_vault_policy(spec).stdout) == bool(
        vault_namespace
    )


def test_the_kubernetes_namespace_can_be_given():
    output = json.loads(
        invoke_vault_policy(build_credential_spec(), "-n", "agents", "--format", "json", namespace=None).stdout
    )
    assert output["role"]["data"]["bound_service_account_namespaces"] == ["agents"]


@pytest.mark.parametrize(
    ("change", "options", "namespace", "expected"),
    [
        ({"vault": None}, [], "agents", "add vault: {role: NAME}"),
        ({"serviceAccounts": []}, [], "agents", "serviceAccounts"),
        ({}, [], None, "give --namespace"),
        ({}, ["-n", "*"], None, "more than it names"),
        ({}, ["-n", "other"], "agents", "leave out --namespace"),
    ],
)
def test_role_without_exact_binding_is_an_error(change, options, namespace, expected):
    spec = {field: value for field, value in (build_credential_spec() | change).items() if value is not None}
    result = invoke_vault_policy(spec, *options, namespace=namespace)
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected in result.stderr


async def test_path_with_the_principal_grants_one_segment_and_doctor_does_not_read_it(vault, kubernetes, tmp_path):
    prefix = generate_unique_name()
    spec = build_credential_spec(path=f"{prefix}/{{task.principal}}/crm")
    script = invoke_vault_policy(spec).stdout.encode()
    subprocess.run(["sh"], input=script, env=vault.environment, check=True, capture_output=True)
    role = spec["vault"]["role"]
    (token_file := tmp_path / "token").write_text(kubernetes.issue_jwt(role))
    token = vault.write("auth/kubernetes/login", role=role, jwt=token_file.read_text())["auth"]["client_token"]
    expected = {
        f"kv/data/{prefix}/ann@example.test/crm": ["read"],
        f"kv/data/{prefix}/team/ann/crm": ["deny"],
        f"kv/data/{prefix}/ann/bank": ["deny"],
    }
    assert vault.write("sys/capabilities", token=token, paths=list(expected))["data"] == expected

    checks = [check async for check in check_vault(ServiceEndpoint(vault.address, str(token_file)), load_spec(spec))]
    assert [check.result for check in checks] == ["ok", "ok", "warning"]
    assert "differs for each user" in checks[-1].detail


def test_auth_setup_for_an_external_vault_permits_a_login_and_keeps_an_existing_configuration(vault, kubernetes):
    spec, mount = build_credential_spec(), generate_unique_name()
    spec["vault"]["authMount"] = mount
    user = {"name": "a", "user": {"token": kubernetes.token}}
    cluster = {"server": kubernetes.address, "certificate-authority": str(kubernetes.pki.file)}
    config = {"clusters": [{"name": "a", "cluster": cluster}], "users": [user], "current-context": "a"}
    config["contexts"] = [{"name": "a", "context": {"cluster": "a", "user": "a"}}]
    (kubeconfig := kubernetes.directory / "kubeconfig").write_text(json.dumps(config))
    environment = vault.environment | {"KUBECONFIG": str(kubeconfig)}
    environment["PATH"] = f"{Path(require_program('kubectl')).parent}:{environment['PATH']}"

    def run_script(script):
        result = subprocess.run(["sh"], input=script, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    # This API server has no controller that fills in a token Secret.
    name, token = "outgate-vault-reviewer", kubernetes.issue_jwt("vault", "https://kubernetes.default.svc")
    secret = {"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token"}
    secret["metadata"] = {"name": name, "annotations": {"kubernetes.io/service-account.name": name}}
    secret["stringData"] = {"token": token, "ca.crt": kubernetes.pki.pem}
    run_script(f"kubectl -n kube-system create -f - <<'END'\n{json.dumps(secret)}\nEND\n")
    for location in ("external", "in-cluster"):
        run_script(invoke_vault_policy(spec, "--setup-auth", location).stdout)
        role = spec["vault"]["role"]
        assert vault.write(f"auth/{mount}/login", role=role, jwt=kubernetes.issue_jwt(role))["auth"]["client_token"]
