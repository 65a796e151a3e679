"""The admission webhooks for pods, policies, ceilings and presets. A handler's kopf id is its URL path."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import kopf

from outgate.loader.shared_presets import check_preset_name, load_preset
from outgate.model.ceiling import CEILING_PLURAL
from outgate.model.preset import PRESET_PLURAL
from outgate.model.spec import GROUP, PLURAL, VERSION, Spec
from outgate.pod import NOT_RECORDED_ANNOTATION, POLICY_LABEL
from outgate.policy.findings import PolicyError
from outgate.presets.shared import SharedPresets
from outgate_kubernetes.client import ApiError
from outgate_operator.api import NAMESPACES_PATH, PRESETS_PATH, InClusterClient, get_policy_path
from outgate_operator.certificate_rotation import CertificateRotator
from outgate_operator.config import InstallConfig
from outgate_operator.impact import predict_ceiling_impact, predict_preset_impact
from outgate_operator.pods.injection import get_policy_name, inject_debug_containers, inject_pod, raise_if_errors
from outgate_operator.pods.platforms import find_namespace_warnings, get_sidecar_ids
from outgate_operator.pods.pod_spec import AdmissionError, Json, get_list, get_object, get_service_account
from outgate_operator.pods.verification import verify_debug_containers, verify_pod
from outgate_operator.policy_cache import PolicyCache, PolicyEntry, get_preset_names
from outgate_operator.resource_cache import CeilingEntry, get_labels, parse_preset
from outgate_operator.status import read_config_maps

_MAX_LABEL_LENGTH = 63
"""Limit: Characters in a policy's name, which must fit in a pod label. A longer name is refused."""
_MAX_WARNINGS = 20
"""Limit: Warnings that kubectl prints for one policy. The rest are omitted, and `outgate check` prints them all."""
_POLICY_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")

# Arguments: the object, the old object, and a list to append warnings to. A mutating handler may return a replacement.
WebhookHandler = Callable[[Json, Json, list[str]], Awaitable[Json | None]]


class AdmissionWebhooks:
    def __init__(
        self, api: InClusterClient, cache: PolicyCache, rotator: CertificateRotator, install: InstallConfig
    ) -> None:
        self._api, self._cache, self._rotator, self._install = api, cache, rotator, install

    def register(self, registry: kopf.OperatorRegistry) -> set[str]:
        """Register every webhook with `registry`, and return their ids."""
        pods, policies, ceilings = ("", "v1", "pods"), (GROUP, VERSION, PLURAL), (GROUP, VERSION, CEILING_PLURAL)
        presets = (GROUP, VERSION, PRESET_PLURAL)
        hooks: list[tuple[str, Any, tuple[str, str, str], str | None, WebhookHandler]] = [
            ("bind-pod", kopf.on.mutate, pods, None, self._bind_audited_pod),
            ("inject-pod", kopf.on.mutate, pods, None, self._inject_pod),
            ("check-pod", kopf.on.validate, pods, None, self._check_pod),
            ("inject-debug", kopf.on.mutate, pods, "ephemeralcontainers", self._inject_debug),
            ("check-debug", kopf.on.validate, pods, "ephemeralcontainers", self._check_debug),
            # Mutating webhooks run before OpenAPI schema validation, whose error messages suggest no fix.
            ("read-policy", kopf.on.mutate, policies, None, self._read_policy),
            ("check-policy", kopf.on.validate, policies, None, self._check_policy),
            ("read-ceiling", kopf.on.mutate, ceilings, None, self._read_ceiling),
            ("check-ceiling", kopf.on.validate, ceilings, None, self._check_ceiling),
            ("read-preset", kopf.on.mutate, presets, None, self._read_preset),
            ("check-preset", kopf.on.validate, presets, None, self._check_preset),
        ]
        for name, decorator, resource, subresource, handler in hooks:
            decorator(*resource, id=name, subresource=subresource, registry=registry)(_create_kopf_handler(handler))
        return {name for name, *_ in hooks}

    async def _bind_audited_pod(self, pod: Json, _: Json, warnings: list[str]) -> Json | None:
        """Label an unlabelled pod whose service account belongs to one policy, which is in audit mode.

        Audit mode must not stop an existing workload, so a pod that cannot be injected is only annotated.
        """
        metadata, account = pod["metadata"], get_service_account(pod["spec"])
        owners = [
            (name, entry.pod_spec)
            for (namespace, name), entry in self._cache.entries.items()
            if namespace == metadata["namespace"] and entry.spec and account in entry.spec.service_accounts
        ]
        if len(owners) != 1 or (spec := owners[0][1]) is None or spec.mode != "audit":
            return None
        name = owners[0][0]
        try:
            inject_pod(pod, name, spec, self._install, None)
        except AdmissionError as error:
            warnings.append(
                f'the policy "{name}" cannot record this pod, and would refuse it: {" ".join(str(error).splitlines())}'
            )
            changes = {"annotations": {**get_object(metadata, "annotations"), NOT_RECORDED_ANNOTATION: str(error)}}
        else:
            warnings.append(
                f'recorded by the policy "{name}"; add the label {POLICY_LABEL}: {name} before enforcing it'
            )
            changes = {"labels": {**get_object(metadata, "labels"), POLICY_LABEL: name}}
        return {**pod, "metadata": metadata | changes}

    async def _inject_pod(self, pod: Json, _: Json, warnings: list[str]) -> Json | None:
        if (binding := await self._find_binding(pod)) is None:
            return None
        name, entry, spec = binding
        namespace = await self._api.call("GET", f"{NAMESPACES_PATH}/{pod['metadata']['namespace']}")
        injected = inject_pod(pod, name, spec, self._install, self._rotator.ca_bundle, get_sidecar_ids(namespace))
        warnings += injected.warnings
        warnings += find_namespace_warnings(get_labels(namespace), self._install)
        if entry.locked:
            warnings.append(f'the policy "{name}" denies everything for now: {entry.error or "it is locked"}')
        return injected.pod

    async def _check_pod(self, pod: Json, _: Json, warnings: list[str]) -> None:
        if binding := await self._find_binding(pod):
            verify_pod(pod, binding[0], binding[2], self._install)

    async def _inject_debug(self, pod: Json, old_object: Json, warnings: list[str]) -> Json:
        entry = self._cache.entries.get((pod["metadata"]["namespace"], get_policy_name(pod, None) or ""))
        return inject_debug_containers(pod, old_object, (entry and entry.spec) or Spec())

    async def _check_debug(self, pod: Json, old_object: Json, warnings: list[str]) -> None:
        verify_debug_containers(pod, old_object)

    async def _read_policy(self, policy: Json, _: Json, warnings: list[str]) -> None:
        await _compile_policy(policy, await self._get_presets(policy))

    async def _read_ceiling(self, ceiling: Json, _: Json, warnings: list[str]) -> None:
        if message := (await asyncio.to_thread(CeilingEntry.parse, ceiling)).error:
            raise AdmissionError(message)

    async def _check_ceiling(self, ceiling: Json, _: Json, warnings: list[str]) -> None:
        if (parsed := await asyncio.to_thread(CeilingEntry.parse, ceiling)).error:
            raise AdmissionError(parsed.error)
        labels_by_namespace = self._cache.namespaces.values
        selected = [
            entry
            for (namespace, _), entry in self._cache.entries.items()
            if parsed.selector.matches_labels(labels_by_namespace.get(namespace, {}))
        ]
        warnings += await asyncio.to_thread(predict_ceiling_impact, selected, parsed)

    async def _read_preset(self, preset: Json, old_object: Json, warnings: list[str]) -> None:
        name = preset["metadata"].get("name", "")
        if not old_object and (message := check_preset_name(name)):
            raise AdmissionError(f"metadata.name: {message}")
        try:
            await asyncio.to_thread(load_preset, name, preset.get("spec"))
        except PolicyError as error:
            raise AdmissionError(str(error)) from None

    async def _check_preset(self, preset: Json, old_object: Json, warnings: list[str]) -> None:
        await self._read_preset(preset, old_object, warnings)
        name = preset["metadata"]["name"]
        presets = {**self._cache.get_valid_presets(), name: load_preset(name, preset["spec"])}
        warnings += await asyncio.to_thread(predict_preset_impact, self._cache.list_preset_users(name), presets)

    async def _get_presets(self, policy: Json) -> SharedPresets:
        """Read the presets that `policy` names from the API server, since one `kubectl apply` may change both."""
        names = get_preset_names(policy)
        listing = await self._api.list_objects(PRESETS_PATH, only_metadata=False) if names else {}
        presets = (parse_preset(raw) for raw in get_list(listing, "items") if raw["metadata"]["name"] in names)
        return {preset.name: preset for preset in presets if preset}

    def _find_role_warnings(self, namespace: str, spec: Spec | None) -> list[str]:
        def get_role_key(spec: Spec | None) -> tuple[str | None, str, str] | None:
            return (
                (spec.vault.namespace, spec.vault.auth_mount, spec.vault.role.lower()) if spec and spec.vault else None
            )

        role_key = get_role_key(spec)
        if not role_key or all(
            key[0] == namespace or get_role_key(entry.spec) != role_key for key, entry in self._cache.entries.items()
        ):
            return []
        return [
            f'vault.role: a policy in another namespace names the role "{role_key[2]}" too, and `outgate vault-policy` '
            f"binds a role to one namespace; use a name such as {namespace}.{role_key[2]}"
        ]

    async def _check_policy(self, policy: Json, old_object: Json, warnings: list[str]) -> None:
        labels = await self._get_namespace_labels(policy["metadata"]["namespace"])
        warnings += find_namespace_warnings(labels, self._install)
        ceilings = self._cache.select_ceilings(labels)
        presets = await self._get_presets(policy)
        entry = (await _compile_policy(policy, presets, lint=True)).with_ceilings(ceilings)
        if violations := [effect for effect in entry.apply_ceilings().effects if effect.error]:
            # A policy that violates a newer ceiling stays editable, provided that the edit adds no violation.
            old_effects = (
                (await asyncio.to_thread(PolicyEntry.compile, old_object, self._cache.get_valid_presets()))
                .with_ceilings(ceilings)
                .apply_ceilings()
                .effects
                if old_object
                else []
            )
            raise_if_errors(
                str(effect) for effect in violations if effect.message not in {old.message for old in old_effects}
            )
        warnings += (*entry.effects, *entry.warnings)[:_MAX_WARNINGS]
        warnings += self._find_role_warnings(policy["metadata"]["namespace"], entry.spec)
        # Only a warning: the same `kubectl apply` may create the ConfigMap next.
        if message := entry.with_config_maps(
            await read_config_maps(self._api, policy["metadata"]["namespace"], entry)
        ).error:
            warnings.append(f"the policy denies everything until this is fixed: {message}")
        uses_vault = entry.spec and any(credential.uses_vault for credential in entry.spec.credentials)
        if uses_vault and not self._install.vault.address:
            warnings.append("credentials: the chart's vault.address is not set, so none can be fetched")

    async def _get_namespace_labels(self, namespace: str) -> Mapping[str, str]:
        return get_labels(await self._api.call("GET", f"{NAMESPACES_PATH}/{namespace}"))

    async def _find_binding(self, pod: Json) -> tuple[str, PolicyEntry, Spec] | None:
        namespace = pod["metadata"]["namespace"]
        name = get_policy_name(pod, None)
        if name is None:
            labels = await self._get_namespace_labels(namespace)
            if (name := get_policy_name(pod, labels.get(POLICY_LABEL))) is None:
                return None
        entry = self._cache.entries.get((namespace, name)) if self._cache.is_fresh else None
        # The watch may not have delivered a newly created policy yet.
        if (
            entry is None
            and _POLICY_NAME.fullmatch(name)
            and (raw := await self._api.get_or_none(get_policy_path(namespace, name)))
        ):
            ceilings = self._cache.select_ceilings(await self._get_namespace_labels(namespace))
            entry = PolicyEntry.compile(raw, await self._get_presets(raw)).with_ceilings(ceilings)
        if entry is None:
            raise AdmissionError(
                f'{POLICY_LABEL}: there is no AgentPolicy "{name}" in the namespace {namespace}; apply it first'
            )
        if entry.pod_spec is None:
            raise AdmissionError(f'the policy "{name}" is not valid: {entry.error}')
        return name, entry, entry.pod_spec


async def _compile_policy(policy: Json, presets: SharedPresets, *, lint: bool = False) -> PolicyEntry:
    """Compile `policy` in a thread, so that a large one does not block the event loop and delay a lock on the feed."""
    if len(name := policy["metadata"].get("name", "")) > _MAX_LABEL_LENGTH:
        raise AdmissionError(
            f'metadata.name: "{name}" is not a valid name; use up to 63 lower-case letters, digits and dashes'
        )
    entry = await asyncio.to_thread(PolicyEntry.compile, policy, presets, lint=lint)
    if entry.error:
        raise AdmissionError(entry.error)
    return entry


def _create_kopf_handler(handler: WebhookHandler) -> Callable[..., Awaitable[None]]:
    async def handle(body: kopf.Body, old: kopf.Body | None, warnings: list[str], patch: kopf.Patch, **_: Any) -> None:
        try:
            mutated = await handler(dict(body), dict(old or {}), warnings)
        except AdmissionError as error:
            raise kopf.AdmissionError(str(error), 403) from None
        except ApiError as error:
            raise kopf.AdmissionError(f"Outgate cannot reach the API server ({error}); try again", 503) from None
        if mutated:
            patch.fns.append(lambda body: body.update(mutated))  # type: ignore[typeddict-item]

    return handle
