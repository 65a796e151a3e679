"""Errors for pod spec fields that could bypass the sidecar, and warnings for secrets that the agent can read.

Reference: Pods / What admission refuses

- `hostNetwork`, `hostPID`, `hostIPC` and `shareProcessNamespace`, which reach the node or the sidecar.
- `privileged`, `procMount: Unmasked`, the sidecar's uid or gid, `SETUID`, `SETGID`, and capabilities beyond the
  baseline Pod Security level, which escape the rules. `IPC_LOCK`, `SYS_NICE` and `SYS_PTRACE` are permitted.
- `hostPath`, inline network volumes such as `nfs`, and `host` in a probe or hook, since the node would act for the pod.
  Claims and CSI volumes are permitted.
- `hostAliases`, `dnsConfig.nameservers`, `dnsConfig.searches`, a space or control character in `dnsConfig.options`, and
  `dnsPolicy` `None` or `Default`, which would choose where the policy's hosts lead.
- `resourceClaims`, and extended resources other than NVIDIA, AMD and Intel GPUs, TPUs, Neuron, `*/fuse`, `*/kvm` and
  the pod interfaces of EKS and GKE. They can attach an RDMA or VFIO device, whose traffic cannot be captured.
- A list or object in the pod spec, a container or a `securityContext` that is newer than this version of Outgate. A new
  scalar gets a warning, unless its name suggests access to the node.
- Use of the sidecar's volumes or ports, a debug container that targets it, and any debug container before capture.
- Another mesh's proxy, an invalid `outgate.dev/task` annotation, and a pod that a later webhook has loosened.

The API server enforces these itself, with ValidatingAdmissionPolicies, also while the operator is down:

- A service account that a policy names cannot run a pod without the sidecar, except in `kube-system` and Outgate's
  namespace.
- No pod projects a token whose audience starts with `outgate-`.
- The policy label, the task annotation and the sidecar's image cannot change, and a running pod cannot be labelled.
- `kubectl exec` and `attach` in Outgate's containers need the verb `exec` on `sidecars.outgate.dev`, which cluster
  admins have and namespace admins do not.
"""

import re
from collections.abc import Iterator

from outgate.pod import CAPTURE_PORT, DNS_PORT, INBOUND_PORT, METRICS_PORT
from outgate_operator.pods import pod_spec
from outgate_operator.pods.pod_spec import (
    Json,
    get_agent_containers,
    get_list,
    get_object,
    get_run_as_id,
    get_token_audiences,
)
from outgate_operator.pods.probes import iter_network_handlers

# The capabilities of the baseline Pod Security level without SETUID and SETGID, plus three that affect only the
# container's own processes.
_PERMITTED_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETPCAP", "SYS_CHROOT"),
    *("IPC_LOCK", "SYS_NICE", "SYS_PTRACE"),
}
# Other volume kinds expose the node's files, or make the node connect to a server that the pod spec names.
_PERMITTED_VOLUME_KINDS = {"configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image", "persistentVolumeClaim"}
_PERMITTED_VOLUME_KINDS |= {"projected", "secret"}
_MESH_CONTAINERS = {
    *("istio-proxy", "istio-init", "istio-validation", "linkerd-proxy", "linkerd-init"),
    *("kuma-sidecar", "kuma-init", "consul-dataplane", "consul-connect-inject-init"),
}
# A new Kubernetes field may bypass the sidecar. But a newer API server may also set one by default in every pod, and
# such defaults are scalars. So an unlisted scalar is admitted with a warning, unless its name suggests access to the
# node or to other containers, and any other unlisted field is refused.
_SUSPICIOUS_FIELD_NAME = re.compile(r"host|share|priv|network|device|access|isolat", re.IGNORECASE)
_KNOWN_POD_FIELDS = frozenset(
    "activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig dnsPolicy enableServiceLinks "  # noqa: SIM905
    "ephemeralContainers evictionResponders hostAliases hostIPC hostNetwork hostPID hostUsers hostname "
    "hostnameOverride imagePullSecrets initContainers nodeName nodeSelector os overhead preemptionPolicy priority "
    "priorityClassName readinessGates resourceClaims resources restartPolicy runtimeClassName schedulerName "
    "schedulingGates schedulingGroup securityContext serviceAccount serviceAccountName setHostnameAsFQDN "
    "shareProcessNamespace subdomain terminationGracePeriodSeconds tolerations topologySpreadConstraints volumes "
    "workloadRef".split()
)
KNOWN_CONTAINER_FIELDS = frozenset(
    "args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports readinessProbe resizePolicy "  # noqa: SIM905
    "resources restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce targetContainerName "
    "terminationMessagePath terminationMessagePolicy tty volumeDevices volumeMounts workingDir".split()
)
KNOWN_SECURITY_CONTEXT_FIELDS = frozenset(
    "allowPrivilegeEscalation appArmorProfile capabilities fsGroup fsGroupChangePolicy privileged procMount "  # noqa: SIM905
    "readOnlyRootFilesystem runAsGroup runAsNonRoot runAsUser seLinuxChangePolicy seLinuxOptions seccompProfile "
    "supplementalGroups supplementalGroupsPolicy sysctls windowsOptions".split()
)
# Any other extended resource may be an RDMA or VFIO network device, whose traffic does not pass through netfilter.
# The AWS and GKE resources are ordinary interfaces in the pod's network namespace, which the capture rules cover.
_PERMITTED_RESOURCE = re.compile(
    r"[^/]+|(nvidia\.com|gpu\.intel\.com)/(gpu|mig-|i915|xe).*|amd\.com/gpu|google\.com/tpu|aws\.amazon\.com/neuron.*"
    r"|[^/]+/(fuse|kvm)|vpc\.amazonaws\.com/pod-eni|networking\.gke\.io\.networks/.+\.IP"
)
_DNS_OPTION_TEXT = re.compile(r"[!-~]*")
_FORBIDDEN_POD_FIELDS = {
    "hostNetwork": "the node's network cannot be captured",
    "hostPID": "the agent would see the node's processes",
    "hostIPC": "the agent would reach the node's processes",
    "shareProcessNamespace": (
        "the agent would see the sidecar's memory and files (kubectl debug sets it, without --share-processes=false)"
    ),
    "resourceClaims": "a claim can attach a network device whose traffic cannot be captured",
}


def find_pod_errors(spec: Json) -> Iterator[str]:
    for field, reason in _FORBIDDEN_POD_FIELDS.items():
        if spec.get(field):
            yield f"{field}: {reason}; remove it"
    dns_overrides = {
        "hostAliases": spec,
        "nameservers": get_object(spec, "dnsConfig"),
        "searches": get_object(spec, "dnsConfig"),
    }
    for field, parent in dns_overrides.items():
        if parent.get(field):
            path = field if parent is spec else f"dnsConfig.{field}"
            yield f"{path}: this overrides DNS for the policy's hosts; remove it, and use the cluster's DNS"
    for option in get_list(get_object(spec, "dnsConfig"), "options"):
        if not _DNS_OPTION_TEXT.fullmatch(text := f"{option.get('name') or ''}:{option.get('value') or ''}"):
            yield f"dnsConfig.options: {text[:100]!r} could add a line to resolv.conf; use printable ASCII, no spaces"
    yield from _find_unknown_field_errors(spec, _KNOWN_POD_FIELDS)
    if spec.get("dnsPolicy") in ("None", "Default"):
        yield f'dnsPolicy: with "{spec["dnsPolicy"]}" the sidecar cannot find Outgate\'s services; use ClusterFirst'
    for volume in get_list(spec, "volumes"):
        if volume.get("name") not in pod_spec.VOLUMES:
            yield from (f'volume "{volume.get("name")}": {error}' for error in _find_volume_errors(volume))


def _list_unknown_fields(parent: Json, known_fields: frozenset[str]) -> Json:
    """Return the unknown fields that are set in `parent`, a pod spec or a container, or in its security context."""
    context = get_object(parent, "securityContext")
    fields = {name: parent[name] for name in parent.keys() - known_fields}
    fields |= {f"securityContext.{name}": context[name] for name in context.keys() - KNOWN_SECURITY_CONTEXT_FIELDS}
    return {name: fields[name] for name in sorted(fields) if fields[name] not in (None, [], {})}


def _find_unknown_field_errors(parent: Json, known_fields: frozenset[str]) -> Iterator[str]:
    for name, value in _list_unknown_fields(parent, known_fields).items():
        if isinstance(value, list | dict) or _SUSPICIOUS_FIELD_NAME.search(name):
            yield f"{name}: this version of Outgate cannot check this field; remove it, or upgrade Outgate"


def find_unknown_field_warnings(spec: Json) -> Iterator[str]:
    names = _list_unknown_fields(spec, _KNOWN_POD_FIELDS)
    for container in get_agent_containers(spec):
        names |= _list_unknown_fields(container, KNOWN_CONTAINER_FIELDS)
    return (f"{name}: this field is newer than Outgate, which does not check it" for name in names)


def _find_volume_errors(volume: Json) -> Iterator[str]:
    for kind in sorted(volume.keys() - _PERMITTED_VOLUME_KINDS - {"name"}):
        yield f"{kind} can bypass the sidecar; use an emptyDir or a persistentVolumeClaim"
    for audience in get_token_audiences(volume):
        if audience.startswith(pod_spec.AUDIENCE_PREFIX):
            yield f'a token for "{audience}" is for the sidecar alone; remove it'


def find_container_errors(spec: Json, container: Json, sidecar_id: int) -> Iterator[str]:
    for error in (*_find_privilege_errors(spec, container, sidecar_id), *_find_isolation_errors(container)):
        yield f'container "{container.get("name")}": {error}'


def _find_privilege_errors(spec: Json, container: Json, sidecar_id: int) -> Iterator[str]:
    context = get_object(container, "securityContext")
    if context.get("privileged"):
        yield "a privileged container can remove the capture rules; remove securityContext.privileged"
    if context.get("procMount") == "Unmasked":
        yield "procMount Unmasked exposes the node's kernel; remove it"
    for capability in get_list(get_object(context, "capabilities"), "add"):
        if capability.upper().removeprefix("CAP_") not in _PERMITTED_CAPABILITIES:
            yield f"the capability {capability} can bypass the sidecar; remove it from capabilities.add"
    for field in ("runAsUser", "runAsGroup"):
        if get_run_as_id(spec, container, field) == sidecar_id:
            yield f"{field} {sidecar_id} is the sidecar's, whose traffic is not captured; choose another"


def _find_isolation_errors(container: Json) -> Iterator[str]:
    yield from _find_unknown_field_errors(container, KNOWN_CONTAINER_FIELDS)
    for resource in get_object(container, "resources", "requests") | get_object(container, "resources", "limits"):
        if not _PERMITTED_RESOURCE.fullmatch(resource):
            yield f'the resource "{resource}" may be a network device whose traffic cannot be captured; remove it'
    if container.get("name") in _MESH_CONTAINERS:
        yield "another mesh's proxy cannot share the pod's traffic; turn that mesh's injection off for this pod"
    if container.get("name") in (pod_spec.CAPTURE_CONTAINER, pod_spec.SIDECAR_CONTAINER):
        yield "this name is Outgate's; choose another"
    if container.get("targetContainerName") in (pod_spec.CAPTURE_CONTAINER, pod_spec.SIDECAR_CONTAINER):
        yield "it would see the sidecar's memory and files; target one of the agent's containers"
    for field, handler in iter_network_handlers(container):
        if handler.get("host"):
            yield f'{field}.host has the kubelet call "{handler["host"]}" from outside the pod; remove it'
    for port in get_list(container, "ports"):
        if port.get("containerPort") in (CAPTURE_PORT, DNS_PORT, INBOUND_PORT, METRICS_PORT):
            yield f"the sidecar listens on port {port['containerPort']}; choose another"
    mounts = [*get_list(container, "volumeMounts"), *get_list(container, "volumeDevices")]
    volume_names = [
        item.get("name") for item in mounts if not (item.get("name") == pod_spec.TRUST_VOLUME and item.get("readOnly"))
    ]
    volume_names += [
        get_object(item, "valueFrom", "fileKeyRef").get("volumeName") for item in get_list(container, "env")
    ]
    for name in volume_names:
        if name in pod_spec.VOLUMES:
            yield f'the volume "{name}" is the sidecar\'s; remove its use here'


def get_secret_warnings(spec: Json) -> list[str]:
    """Return a warning for each Secret and service account token that `spec` exposes to an agent container."""
    containers = get_agent_containers(spec)
    mounted = {mount.get("name") for item in containers for mount in get_list(item, "volumeMounts")}
    names = []
    for container in containers:
        names += [get_object(item, "valueFrom", "secretKeyRef").get("name") for item in get_list(container, "env")]
        names += [get_object(item, "secretRef").get("name") for item in get_list(container, "envFrom")]
    warnings = []
    for volume in get_list(spec, "volumes"):
        if volume.get("name") in mounted:
            names.append(get_object(volume, "secret").get("secretName"))
            names += [
                get_object(item, "secret").get("name") for item in get_list(get_object(volume, "projected"), "sources")
            ]
            if get_token_audiences(volume):
                warnings.append(f'the agent can read the service account token in the volume "{volume["name"]}"')
    return warnings + [
        f'the agent can read the Secret "{name}"; move it to Vault and name it in the policy\'s credentials'
        for name in dict.fromkeys(names)
        if name
    ]
