import shlex
import shutil
import subprocess
from itertools import pairwise

import msgspec
import pytest
import yaml

from outgate import __version__
from outgate.pod import METRICS_PORT
from outgate_operator.certificate_rotation import OPERATOR_SECRET, REVIEW_SECRET
from outgate_operator.config import OperatorConfig
from outgate_review.config import ReviewConfig
from tests.support.prerequisites import ROOT, require_program

CERT_MANAGER = ("certManager.enabled=true", "certManager.issuerRef.name=company")
ALL_FEATURES = ("capture=node", "networkPolicy.namespaces={agents}", "review.database.secret=db", *CERT_MANAGER)


def render_chart(*values, chart=ROOT / "charts/outgate", api_version=None):
    command = [require_program("helm"), "template", "outgate", chart, "--namespace", "outgate-system"]
    command += [f"--api-versions={api_version}"] if api_version else []
    return subprocess.run(
        [*command, *(f"--set={item}" for item in values)], capture_output=True, text=True, check=False
    )


def render_objects(*values, **options):
    result = render_chart(*values, **options)
    assert result.returncode == 0, result.stderr
    documents = yaml.load_all(result.stdout, yaml.CSafeLoader)
    return {(item["kind"], item["metadata"]["name"]): item for item in documents if item}


def decode_config(rendered, name, model):
    return msgspec.yaml.decode(rendered["ConfigMap", name]["data"]["config.yaml"], type=model)


def test_chart_renders_when_its_directory_is_copied_alone(tmp_path):
    assert (
        render_objects(chart=shutil.copytree(ROOT / "charts/outgate", tmp_path / "c", symlinks=True))
        == render_objects()
    )


def test_chart_accepts_the_condition_of_a_parent_chart():
    assert render_objects("enabled=true") == render_objects()


def test_chart_rendering_is_deterministic():
    assert render_objects(*ALL_FEATURES) == render_objects(*ALL_FEATURES)


def test_chart_defaults_equal_config_defaults():
    assert decode_config(render_objects(), "outgate-operator", OperatorConfig) == OperatorConfig()
    chart = yaml.safe_load((ROOT / "charts/outgate/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


@pytest.mark.parametrize(
    ("values", "full_image", "sidecar_image"),
    [
        ((), f"outgate:{__version__}", f"outgate:{__version__}-sidecar"),
        (("image.repository=mirror",), f"mirror:{__version__}", f"mirror:{__version__}"),
        (("image.tag=patched",), "outgate:patched", "outgate:patched"),
        (("image.tag=patched", "sidecar.image=small:1"), "outgate:patched", "small:1"),
    ],
)
def test_a_released_chart_uses_the_small_image_only_where_it_exists(tmp_path, values, full_image, sidecar_image):
    chart = shutil.copytree(ROOT / "charts/outgate", tmp_path / "outgate")
    with (chart / "Chart.yaml").open("a") as file:
        yaml.safe_dump({"annotations": {"outgate.dev/released-image": f"outgate:{__version__}"}}, file)
    rendered = render_objects(*values, chart=chart)
    assert decode_config(rendered, "outgate-operator", OperatorConfig).install.image == sidecar_image
    for name in ("outgate-operator", "outgate-review"):
        assert rendered["Deployment", name]["spec"]["template"]["spec"]["containers"][0]["image"] == full_image


def test_values_reach_the_operator():
    rendered = render_objects(
        "vault.address=https://vault.test", "upstreamProxy=http://proxy.test:3128", "noProxy={.svc}"
    )
    install = decode_config(rendered, "outgate-operator", OperatorConfig).install
    assert install.vault.address == "https://vault.test"
    assert (install.upstream_proxy, install.no_proxy) == ("http://proxy.test:3128", (".svc",))


def test_audit_and_otlp_values_reach_review_and_the_operator():
    rendered = render_objects(
        "otlp.url=https://otel.test", "review.audit.retention=90d", "review.audit.reviewReads=true"
    )
    assert decode_config(rendered, "outgate-operator", OperatorConfig).install.otlp.url == "https://otel.test"
    assert decode_config(rendered, "outgate-review", ReviewConfig).audit.retention == "90d"


def test_only_the_operator_mounts_the_proxys_login():
    rendered = render_objects("upstreamProxy=http://proxy.test", "upstreamProxyLogin=company-login")
    assert [key for key, item in rendered.items() if "company-login" in str(item)] == [
        ("Deployment", "outgate-operator")
    ]
    (container,) = rendered["Deployment", "outgate-operator"]["spec"]["template"]["spec"]["containers"]
    assert (
        decode_config(rendered, "outgate-operator", OperatorConfig).proxy_login_dir
        == container["volumeMounts"][-1]["mountPath"]
    )


def test_pods_are_hardened_and_roles_have_no_wildcard_or_unnamed_secrets():
    rendered = render_objects(*ALL_FEATURES)
    pods = {
        name: item["spec"]["template"] for (kind, name), item in rendered.items() if kind in ("Deployment", "DaemonSet")
    }
    assert pods.keys() == {"outgate-operator", "outgate-review", "outgate-node"}
    for name, pod in pods.items():
        (container,) = pod["spec"]["containers"]
        context = container["securityContext"]
        assert (context["readOnlyRootFilesystem"], context["capabilities"]["drop"]) == (True, ["ALL"])
        assert ("add" in context["capabilities"]) == (name == "outgate-node")
        assert {"requests", "limits"} <= container["resources"].keys()
    for rule in (rule for (kind, _), item in rendered.items() if kind.endswith("Role") for rule in item["rules"]):
        assert "*" not in str(rule)
        assert "secrets" not in rule["resources"] or rule["resourceNames"]


def test_cert_manager_certificates_have_the_service_dns_names():
    rendered = render_objects(*CERT_MANAGER)
    operator = decode_config(rendered, "outgate-operator", OperatorConfig)
    assert operator.cert_manager
    for name, secret in (("operator", OPERATOR_SECRET), ("review", REVIEW_SECRET)):
        spec = rendered["Certificate", f"outgate-{name}"]["spec"]
        assert (spec["secretName"], spec["dnsNames"]) == (secret, operator.install.get_dns_names(name))
    assert "issuerRef.name is missing" in render_chart("certManager.enabled=true").stderr


def test_network_policy_allows_egress_to_operator_and_review():
    rendered = render_objects(*ALL_FEATURES)
    network_policy = rendered["NetworkPolicy", "outgate-agents"]
    assert network_policy["metadata"]["namespace"] == "agents"
    assert network_policy["spec"]["ingress"] == [{"ports": [{"protocol": "TCP", "port": METRICS_PORT}]}]
    _, links, _ = network_policy["spec"]["egress"]
    for name, port in (("operator", "feed"), ("review", "https")):
        pod = rendered["Deployment", f"outgate-{name}"]["spec"]["template"]
        assert links["to"][0]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert {"name": port, "containerPort": links["ports"][0]["port"]} in pod["spec"]["containers"][0]["ports"]


def test_review_has_one_writer_on_sqlite_and_replicas_on_postgresql():
    for values, replicas, url_file in [((), 1, None), (("review.database.secret=db",), 2, "/data/url")]:
        rendered = render_objects(*values)
        assert rendered["Deployment", "outgate-review"]["spec"]["replicas"] == replicas
        assert decode_config(rendered, "outgate-review", ReviewConfig).database.url_file == url_file
        assert (("PersistentVolumeClaim", "outgate-review") in rendered) == (replicas == 1)
        assert (("PodDisruptionBudget", "outgate-review") in rendered) == (replicas == 2)


def test_uninstall_retains_crds_storage_and_validating_admission():
    retained_kinds = {
        kind
        for (kind, _), item in render_objects().items()
        if item["metadata"].get("annotations", {}).get("helm.sh/resource-policy") == "keep"
    }
    assert retained_kinds == {
        "CustomResourceDefinition",
        "PersistentVolumeClaim",
        "Secret",
        "ValidatingWebhookConfiguration",
        "ValidatingAdmissionPolicy",
        "ValidatingAdmissionPolicyBinding",
    }


@pytest.mark.parametrize(
    "value",
    [
        *("vault.adress=https://vault.test", "vault.address=vault:8200", "capture=none"),
        *("upstreamProxy=https://p.test", "upstreamProxy=http://team:password@p.test", "review.audit.retenton=1h"),
    ],
)
def test_invalid_value_fails_rendering(value):
    result = render_chart(value)
    assert result.returncode == 1
    assert value.partition("=")[0].rpartition(".")[2] in result.stderr


def test_the_manuals_install_command_configures_a_webhook_with_a_decision_url():
    section = (ROOT / "docs/install.md").read_text().partition("## Ten commands")[2].split("```")[1]
    commands = section.replace("\\\n", "").strip().splitlines()[1:]
    assert len(commands) == 10
    (arguments,) = (shlex.split(command) for command in commands if command.startswith("helm install"))
    values = [value for option, value in pairwise(arguments) if option == "--set"]
    config = decode_config(render_objects(*values), "outgate-review", ReviewConfig)
    assert config.find_channel(config.default_channel, "agents").webhook.secret_file == "/secrets/on-call/secret"
    assert config.service_url == "http://outgate-review.outgate-system.svc"
