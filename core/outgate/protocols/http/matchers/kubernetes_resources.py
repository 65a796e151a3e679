"""Facts about the built-in resources of Kubernetes."""

# Each entry is a plural, followed by its short names.
_RESOURCES = """
bindings; componentstatuses cs; configmaps cm; endpoints ep; events ev; limitranges limits; namespaces ns; nodes no;
persistentvolumeclaims pvc; persistentvolumes pv; pods po; podtemplates; replicationcontrollers rc;
resourcequotas quota; secrets; serviceaccounts sa; services svc; controllerrevisions; daemonsets ds; deployments deploy;
replicasets rs; statefulsets sts; horizontalpodautoscalers hpa; cronjobs cj; jobs; certificatesigningrequests csr;
leases; endpointslices; ingressclasses; ingresses ing; networkpolicies netpol; ipaddresses ip; servicecidrs;
runtimeclasses; poddisruptionbudgets pdb; clusterrolebindings; clusterroles; rolebindings; roles; priorityclasses pc;
csidrivers; csinodes; csistoragecapacities; storageclasses sc; volumeattachments; volumeattributesclasses vac;
customresourcedefinitions crd crds; apiservices; mutatingwebhookconfigurations; validatingwebhookconfigurations;
validatingadmissionpolicies; validatingadmissionpolicybindings; flowschemas; prioritylevelconfigurations; tokenreviews;
subjectaccessreviews; selfsubjectaccessreviews; selfsubjectrulesreviews; localsubjectaccessreviews; selfsubjectreviews;
deviceclasses; resourceclaims; resourceclaimtemplates; resourceslices
"""


def _get_singular(plural: str) -> str:
    if plural.endswith("ies"):
        return f"{plural[:-3]}y"
    return plural.removesuffix("es" if plural.endswith(("sses", "uses")) else "s")


PLURAL_BY_ALIAS = {
    alias: plural
    for plural, *short_names in map(str.split, _RESOURCES.split(";"))
    for alias in (_get_singular(plural), *short_names)
}

# The API server itself serves these groups. Another could belong to an aggregated server that ignores `dryRun`.
BUILT_IN_GROUPS = frozenset({"", "apps", "autoscaling", "batch", "policy"}) | {
    f"{name}.k8s.io"
    for name in [
        "admissionregistration",
        "apiextensions",
        "certificates",
        "coordination",
        "discovery",
        "events",
        "networking",
        "node",
        "rbac.authorization",
        "resource",
        "scheduling",
        "storage",
    ]
}

SECRET_VARIABLE_NAME = (
    "PASS|[Pp]ass|PWD|SECRET|[Ss]ecret|TOKEN|[Tt]oken|KEY|[Kk]ey|CREDENTIAL|[Cc]redential|DSN|dsn|PRIVATE|AUTH"
)
URL_WITH_PASSWORD = "://[^/@:]*:[^/@]*@|[Pp]assword="
# JSONPaths of inline variables that look like secrets, and of the copy of them that `kubectl apply` stores.
INLINE_SECRET_PATHS = (
    f"$..env[?search(@.name, '{SECRET_VARIABLE_NAME}') || search(@.value, '{URL_WITH_PASSWORD}')].value",
    f"""$..annotations[?search(@, '"env":') && search(@, '{SECRET_VARIABLE_NAME}|{URL_WITH_PASSWORD}')]""",
)
