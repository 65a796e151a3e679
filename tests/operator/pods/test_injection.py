import copy
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.loader.documents import load_spec
from outgate.pod import POLICY_LABEL, TASK_ANNOTATION, SidecarSettings
from outgate_operator.config import InstallConfig, VaultEndpoint
from outgate_operator.pods.injection import get_policy_name, inject_debug_containers, inject_pod
from outgate_operator.pods.platforms import find_namespace_warnings
from outgate_operator.pods.pod_spec import AdmissionError
from outgate_operator.pods.verification import verify_debug_containers, verify_pod

CREDENTIAL = {"name": "key", "vault": {"mount": "kv", "path": "a", "key": "b"}, "inject": {"bearer": {}}, "env": "KEY"}
POLICY = load_spec({"serviceAccounts": ["agent"], "vault": {"role": "agent"}, "credentials": [CREDENTIAL]}).spec
INSTALL = InstallConfig(
    vault=VaultEndpoint("https://vault.test", "VAULT CA"), upstream_proxy="http://proxy.test", no_proxy=("in.test",)
)


def make_pod(container=None, annotations=None, **spec):
    containers = [{"name": "agent", "image": "agent:1", **(container or {})}]
    metadata = {"name": "p", "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"serviceAccountName": "agent", "containers": containers, **spec}}


def inject(original):
    return inject_pod(original, "p", POLICY, INSTALL, "CA").pod


def inject_agent_container(container=None, **spec):
    return inject(make_pod(container, **spec))["spec"]["containers"][0]


def get_variables(container):
    return {item["name"]: item.get("value") for item in container["env"]}


def get_settings(result):
    return msgspec.json.decode(result["spec"]["initContainers"][1]["env"][0]["value"], type=SidecarSettings)


def make_token_volume(audience):
    return {"name": "t", "projected": {"sources": [{"serviceAccountToken": {"audience": audience, "path": "t"}}]}}


def test_capture_and_the_sidecar_start_before_the_pods_own_init_containers():
    result = inject(make_pod(initContainers=[{"name": "fetch"}]))
    capture, sidecar, fetch = result["spec"]["initContainers"]
    assert [capture["name"], sidecar["name"], fetch["name"]] == ["outgate-capture", "outgate-sidecar", "fetch"]
    assert sidecar["restartPolicy"] == "Always"
    assert f"--id={sidecar['securityContext']['runAsGroup']}" in capture["args"]
    assert result["metadata"]["labels"][POLICY_LABEL] == "p"
    for item in (fetch, *result["spec"]["containers"]):
        assert item["securityContext"]["allowPrivilegeEscalation"] is False
        assert item["securityContext"]["capabilities"] == {"drop": ["NET_RAW", "SETGID", "SETUID"]}
        assert {(mount["name"], mount["readOnly"]) for mount in item["volumeMounts"]} == {("outgate-trust", True)}


def test_sidecar_settings_contain_links_and_task():
    result = inject(
        make_pod(annotations={TASK_ANNOTATION: '{"summary": "pay $$5 to $(HOME)", "params": {"issue": 7}}'})
    )
    settings = get_settings(result)
    assert (settings.task.summary, settings.task.params) == ("pay $$5 to $(HOME)", {"issue": 7})
    assert "$" not in result["spec"]["initContainers"][1]["env"][0]["value"]
    assert (settings.feed.ca, settings.review.ca, settings.vault.ca) == ("CA", "CA", "VAULT CA")
    assert (settings.upstream_proxy, settings.no_proxy) == ("http://proxy.test", ("in.test", "svc", "cluster.local"))


@pytest.mark.parametrize(
    ("volume", "is_untrusted"),
    [
        ({"persistentVolumeClaim": {"claimName": "c", "readOnly": True}}, True),
        ({"csi": {"driver": "files.test"}}, True),
        ({"ephemeral": {"volumeClaimTemplate": {"spec": {"dataSourceRef": {"name": "snapshot"}}}}}, True),
        ({"ephemeral": {"volumeClaimTemplate": {"spec": {}}}}, False),
        ({"emptyDir": {}}, False),
        ({"configMap": {"name": "c"}}, False),
    ],
)
def test_a_volume_that_others_may_have_written_makes_the_session_untrusted(volume, is_untrusted):
    untrusted_by = get_settings(inject(make_pod(volumes=[{"name": "notes", **volume}]))).untrusted_by
    assert untrusted_by == ('the persistent volume "notes"' if is_untrusted else None)


def test_inbound_ports_are_relayed_and_make_the_session_untrusted():
    policy = load_spec({"serviceAccounts": ["agent"], "inbound": {"ports": [8080]}}).spec
    result = inject_pod(make_pod(), "p", policy, INSTALL, "CA").pod
    assert "--inbound=8080" in result["spec"]["initContainers"][0]["args"]
    assert (get_settings(result).inbound_ports, get_settings(result).untrusted_by) == ((8080,), "an inbound port")


@pytest.mark.parametrize(("grace_seconds", "expected_seconds"), [(None, 38), (0, 8), (120, 128)])
def test_the_grace_period_is_extended_once_for_the_sidecar(grace_seconds, expected_seconds):
    once = inject(make_pod(terminationGracePeriodSeconds=grace_seconds))
    assert once["spec"]["terminationGracePeriodSeconds"] == expected_seconds
    assert inject(once) == once
    assert json.loads(once["spec"]["initContainers"][1]["env"][0]["value"])["graceSeconds"] == expected_seconds
    once["spec"]["terminationGracePeriodSeconds"] += 60
    verify_pod(once, "p", POLICY, INSTALL)


def test_sidecar_id_is_random_per_pod():
    user_ids = {inject(make_pod())["spec"]["initContainers"][1]["securityContext"]["runAsUser"] for _ in range(20)}
    assert len(user_ids) > 1 and all(40000 <= item <= 59999 for item in user_ids)


def test_an_image_cannot_choose_both_of_its_ids():
    assert inject_agent_container()["securityContext"]["runAsGroup"] == 0
    assert "runAsGroup" not in inject_agent_container(securityContext={"runAsUser": 1000})["securityContext"]
    assert inject_agent_container({"securityContext": {"runAsGroup": 5}})["securityContext"]["runAsGroup"] == 5


def test_automounted_token_is_removed():
    volume = make_token_volume("") | {"name": "kube-api-access-x1y2z"}
    result = inject(make_pod({"volumeMounts": [{"name": volume["name"], "mountPath": "/t"}]}, volumes=[volume]))
    assert "kube-api-access" not in json.dumps(result)
    assert result["spec"]["automountServiceAccountToken"] is False


def test_a_credentials_variable_holds_only_the_placeholder():
    container = inject_agent_container(
        {"env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "real", "key": "k"}}}]}
    )
    assert [item for item in container["env"] if item["name"] == "KEY"] == [
        {"name": "KEY", "value": "outgate-placeholder"}
    ]


def test_existing_java_options_are_preserved():
    literal = get_variables(inject_agent_container({"env": [{"name": "JAVA_TOOL_OPTIONS", "value": "-Xmx1g"}]}))
    assert literal["JAVA_TOOL_OPTIONS"].startswith("-Xmx1g -Djavax.net.ssl.trustStore=")
    indirect = get_variables(inject_agent_container({"envFrom": [{"configMapRef": {"name": "flags"}}]}))
    assert "JAVA_TOOL_OPTIONS" not in indirect
    assert "trustStore" in indirect["_JAVA_OPTIONS"]


def test_probe_ports_are_replaced_with_aliases():
    container = {
        "ports": [{"name": "web", "containerPort": 8080}],
        "readinessProbe": {"httpGet": {"port": "web"}},
        "livenessProbe": {"grpc": {"port": 9000}},
        "lifecycle": {"preStop": {"httpGet": {"port": 8080}}},
    }
    spec = inject(make_pod(container))["spec"]
    result = spec["containers"][0]
    assert result["readinessProbe"] == result["lifecycle"]["preStop"] == {"httpGet": {"port": 14900}}
    assert result["livenessProbe"] == {"grpc": {"port": 14901}}
    assert spec["initContainers"][0]["args"][-2:] == ["--probe=14900:8080", "--probe=14901:9000"]


def test_exposed_secrets_and_tokens_produce_warnings():
    container = {"envFrom": [{"secretRef": {"name": "aws"}}], "volumeMounts": [{"name": "t"}, {"name": "s"}]}
    volumes = [make_token_volume("sts"), {"name": "s", "secret": {"secretName": "ssh"}}]
    warnings = inject_pod(make_pod(container, volumes=volumes), "p", POLICY, INSTALL, None).warnings
    assert [item.split('"')[1] for item in warnings] == ["t", "aws", "ssh"]


def test_pod_label_overrides_namespace_label_and_cannot_be_empty():
    assert get_policy_name(make_pod(), "default") == "default"
    assert get_policy_name({"metadata": {"labels": {POLICY_LABEL: "own"}}}, "default") == "own"
    with pytest.raises(AdmissionError, match="is empty"):
        get_policy_name({"metadata": {"labels": {POLICY_LABEL: ""}}}, "default")


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (make_pod(serviceAccountName="other"), '"other" may not use the policy "p"'),
        *(
            (make_pod(**{field: True}), field)
            for field in ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace")
        ),
        (make_pod(volumes=[{"name": "v", "hostPath": {"path": "/"}}]), 'volume "v": hostPath'),
        (make_pod(volumes=[{"name": "v", "nfs": {"server": "x.test"}}]), 'volume "v": nfs'),
        (make_pod(volumes=[make_token_volume("outgate-vault")]), "for the sidecar alone"),
        (make_pod(volumes=[make_token_volume("outgate-operator/other")]), "for the sidecar alone"),
        (make_pod(hostAliases=[{"ip": "10.0.0.1", "hostnames": ["api.test"]}]), "hostAliases"),
        (make_pod(dnsConfig={"nameservers": ["10.0.0.1"]}), "dnsConfig.nameservers"),
        (make_pod(dnsConfig={"searches": ["x.test"]}), "dnsConfig.searches"),
        (make_pod(dnsConfig={"options": [{"name": "rotate\nnameserver 10.0.0.1"}]}), "add a line to resolv.conf"),
        (make_pod(dnsConfig={"options": [{"name": "ndots", "value": "1\rsearch\tx.test"}]}), "dnsConfig.options"),
        (make_pod(resourceClaims=[{"name": "nic", "resourceClaimName": "nic"}]), "resourceClaims: a claim"),
        (make_pod({"resources": {"limits": {"rdma/hca": "1"}}}), '"rdma/hca" may be a network device'),
        (make_pod({"resources": {"requests": {"nvidia.com/hostdev": "1"}}}), "nvidia.com/hostdev"),
        (make_pod(futureNetworks=["a"]), "futureNetworks: this version"),
        (make_pod(securityContext={"futureIsolation": False}), "securityContext.futureIsolation"),
        (make_pod({"futureDevices": ["a"]}), "futureDevices: this version"),
        (make_pod({"securityContext": {"futureAccess": True}}), "securityContext.futureAccess"),
        (make_pod(hostFuture=True), "hostFuture: this version"),
        (make_pod(runtimeClassName="gvisor"), "is gVisor"),
        (make_pod(schedulerName="fargate-scheduler"), "use an EC2 node group"),
        (make_pod(dnsPolicy="Default"), "use ClusterFirst"),
        (make_pod({"securityContext": {"privileged": True}}), "privileged"),
        (make_pod({"securityContext": {"procMount": "Unmasked"}}), "procMount"),
        *(
            (make_pod(initContainers=[{"name": "i", "securityContext": {"capabilities": {"add": [name]}}}]), name)
            for name in ("NET_ADMIN", "cap_net_raw", "SETUID", "SYS_ADMIN", "BPF", "ALL")
        ),
        (make_pod({"livenessProbe": {"httpGet": {"host": "x.test", "port": 80}}}), "livenessProbe.httpGet.host"),
        (make_pod({"lifecycle": {"preStop": {"tcpSocket": {"host": "x.test", "port": 80}}}}), "preStop.tcpSocket.host"),
        (make_pod({"volumeMounts": [{"name": "outgate-tokens", "readOnly": True}]}), '"outgate-tokens" is the sidecar'),
        (make_pod({"volumeMounts": [{"name": "outgate-trust"}]}), '"outgate-trust" is the sidecar'),
        (
            make_pod({"env": [{"name": "A", "valueFrom": {"fileKeyRef": {"volumeName": "outgate-state"}}}]}),
            "outgate-state",
        ),
        (make_pod({"name": "istio-proxy"}), "another mesh"),
        (make_pod({"name": "outgate-sidecar"}), "this name is Outgate's"),
        *((make_pod({"ports": [{"containerPort": port}]}), f"port {port}") for port in (14801, 14802, 14853, 14890)),
        (make_pod(annotations={TASK_ANNOTATION: "{"}), "write a JSON object"),
        (make_pod(annotations={TASK_ANNOTATION: '{"sumary": ""}'}), "unknown field `sumary`"),
        (make_pod(annotations={TASK_ANNOTATION: " " * 20_000}), "shorten it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsafe_or_invalid_pod_is_refused_with_the_reason(original, reason):
    with pytest.raises(AdmissionError, match=reason):
        inject(original)


def test_ordinary_dns_options_and_accelerators_are_admitted():
    resources = {"limits": {"cpu": "1", "hugepages-2Mi": "2Mi", "nvidia.com/gpu": "1"}}
    dns_config = {"options": [{"name": "ndots", "value": "2"}, {"name": "single-request-reopen"}]}
    spec = inject(make_pod({"resources": resources}, dnsConfig=dns_config))["spec"]
    assert (spec["dnsConfig"], spec["containers"][0]["resources"]) == (dns_config, resources)


def test_forged_sidecar_is_replaced():
    expected = inject(make_pod())
    forged = copy.deepcopy(expected)
    forged["spec"]["initContainers"][0]["args"] = ["--version"]
    forged["spec"]["initContainers"][1]["image"] = "mine:1"
    forged["spec"]["volumes"][0] = {"name": "outgate-state", "persistentVolumeClaim": {"claimName": "mine"}}
    assert inject(forged) == expected
    forged["spec"]["securityContext"] = {
        "runAsUser": expected["spec"]["initContainers"][1]["securityContext"]["runAsUser"]
    }
    with pytest.raises(AdmissionError, match="is the sidecar's"):
        inject(forged)


@pytest.mark.parametrize(
    ("later_webhook", "reason"),
    [
        (lambda spec: spec["initContainers"][1].pop("restartPolicy"), '"outgate-sidecar": restartPolicy was changed'),
        (lambda spec: spec["initContainers"][1]["env"].append({"name": "LD_PRELOAD"}), "env was changed"),
        (lambda spec: spec["initContainers"][1].update(image="other/outgate:0.1.0"), "image was changed"),
        (lambda spec: spec["initContainers"][1]["securityContext"].update(privileged=True), "securityContext was"),
        (lambda spec: spec["initContainers"][1]["env"][0].update(value="{}"), "env was changed"),
        (lambda spec: spec["initContainers"].insert(0, {"name": "first"}), "before any other container"),
        (lambda spec: spec["containers"].append({"name": "x", "securityContext": {"privileged": True}}), "privileged"),
        (lambda spec: spec["containers"].append({"name": "x"}), '"x": securityContext'),
        (lambda spec: spec["volumes"].append({"name": "kube-api-access-1"}), 'volume "kube-api-access-1"'),
        (lambda spec: spec["volumes"][0].update(emptyDir={}), 'volume "outgate-state"'),
    ],
)
def test_verification_rejects_changes_by_a_later_webhook(later_webhook, reason):
    result = inject(make_pod())
    later_webhook(result["spec"])
    with pytest.raises(AdmissionError, match=reason):
        verify_pod(result, "p", POLICY, INSTALL)


@pytest.mark.parametrize("image", ["outgate:0.0.9", "outgate:0.2.0-sidecar", f"outgate@sha256:{'0' * 64}"])
def test_pod_injected_by_a_replica_of_another_version_is_admitted(image):
    verify_pod(inject_pod(make_pod(), "p", POLICY, InstallConfig(image=image), "OLD CA").pod, "p", POLICY, INSTALL)


def test_field_that_a_newer_api_server_defaults_is_admitted_with_a_warning():
    pod = inject(make_pod())
    pod["spec"]["futurePolicy"] = "Default"
    for container in (*pod["spec"]["initContainers"], *pod["spec"]["containers"]):
        container["stopPolicy"] = container["securityContext"]["futureMode"] = "Default"
    verify_pod(pod, "p", POLICY, INSTALL)
    warnings = inject_pod(pod, "p", POLICY, INSTALL, None).warnings
    assert [text.split(":")[0] for text in warnings] == ["futurePolicy", "securityContext.futureMode", "stopPolicy"]


def test_identity_webhooks_are_told_to_skip_the_injected_containers():
    annotations = inject(make_pod(annotations={"eks.amazonaws.com/skip-containers": "logs"}))["metadata"]["annotations"]
    assert {key: value for key, value in annotations.items() if key.endswith("skip-containers")} == {
        "eks.amazonaws.com/skip-containers": "logs,outgate-capture,outgate-sidecar",
        "azure.workload.identity/skip-containers": "outgate-capture;outgate-sidecar",
    }


@pytest.mark.parametrize(
    ("level", "capture", "warning_count"),
    [("baseline", "init", 1), ("restricted", "node", 0), ("privileged", "init", 0)],
)
def test_namespace_that_refuses_net_admin_produces_a_warning(level, capture, warning_count):
    warnings = list(
        find_namespace_warnings({"pod-security.kubernetes.io/enforce": level}, InstallConfig(capture=capture))
    )
    assert len(warnings) == warning_count and all("capture: node" in text for text in warnings)


def test_debug_container_is_hardened_like_an_agent_container():
    capture_status = {"name": "outgate-capture", "state": {"terminated": {"exitCode": 0}}}
    before = inject(make_pod()) | {"status": {"initContainerStatuses": [capture_status]}}

    def make_debug_pod(**fields):
        return before | {"spec": before["spec"] | {"ephemeralContainers": [{"name": "debug", **fields}]}}

    confined = inject_debug_containers(make_debug_pod(targetContainerName="agent"), before, POLICY)
    verify_debug_containers(confined, before)
    (container,) = confined["spec"]["ephemeralContainers"]
    assert container["securityContext"] == before["spec"]["containers"][0]["securityContext"]
    with pytest.raises(AdmissionError, match="securityContext was changed"):
        verify_debug_containers(make_debug_pod(), before)
    with pytest.raises(AdmissionError, match="the sidecar's memory"):
        inject_debug_containers(make_debug_pod(targetContainerName="outgate-sidecar"), before, POLICY)
    capture_status["state"] = {"running": {}}
    with pytest.raises(AdmissionError, match="not captured yet"):
        inject_debug_containers(make_debug_pod(), before, POLICY)


_NAMES = st.sampled_from(["A", "KEY", "SSL_CERT_FILE", "JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS"])
_PROBE = st.builds(
    lambda kind, port: {kind: {"port": port}},
    st.sampled_from(["httpGet", "grpc"]),
    st.sampled_from([80, 14900, 14901, "web"]),
)
_CONTAINER = st.fixed_dictionaries(
    {"name": st.text("abc", min_size=1), "resources": st.just({"future": {}})},
    optional={
        "env": st.lists(
            st.builds(dict, name=_NAMES, value=st.text("-x$ "))
            | st.builds(dict, name=_NAMES, valueFrom=st.just({"fieldRef": {}})),
            max_size=3,
        ),
        "envFrom": st.just([{"configMapRef": {"name": "c"}}]),
        "ports": st.just([{"name": "web", "containerPort": 80}]),
        "livenessProbe": _PROBE,
        "startupProbe": _PROBE,
        "volumeMounts": st.lists(
            st.builds(dict, name=st.just("v"), mountPath=st.sampled_from(["/a", "/etc/ssh"])), max_size=2
        ),
        "securityContext": st.sampled_from([None, {"runAsUser": 7}, {"capabilities": {"drop": ["ALL"]}}]),
    },
)


@settings(max_examples=60)
@given(st.lists(_CONTAINER, min_size=1, max_size=2), st.lists(_CONTAINER, max_size=2))
def test_injection_is_idempotent_and_preserves_unknown_nested_fields(containers, first):
    original = make_pod(containers=containers, initContainers=first, affinity={"future": []})
    snapshot = copy.deepcopy(original)
    once = inject(original)
    assert original == snapshot
    assert inject(once) == once
    verify_pod(once, "p", POLICY, INSTALL)
    assert once["spec"]["affinity"] == {"future": []}
    assert all(item["resources"] == {"future": {}} for item in once["spec"]["containers"])
