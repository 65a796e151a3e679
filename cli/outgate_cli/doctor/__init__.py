"""The checks of `outgate doctor`. They run through the API server, or in a *component*: review or a sidecar.

Reference: Commands / What `doctor` checks

For the installation: that every pod is ready; that the webhooks and admission policies exist, fail closed and refuse a
dry run; that each certificate has over a fifth of its lifetime left; that review can read its database; that each
channel has its secret, answers over trusted TLS and has no notification waiting; that the identity provider answers;
that every pod of a policy has the sidecar; that Cilium's socket load balancing is off in pods; and that each policy is
`Ready`, unlocked and names only channels of its namespace.

For a pod: that its sidecar is ready and has not restarted; capture; both links, with at most 1,000 records not yet
stored; whether the session is halted; the Vault login; and each credential, with every field that its kind needs.

`--json` prints objects with `name`, `result` (`ok`, `warning` or `failed`), `detail` and `fix`. A check that you lack
the right for is a warning. One replica of review is asked. The checks in a container have two minutes, and share its
memory limit. Vault's audit log shows a login, each read, an SSH certificate with the key id `outgate:doctor` and a
lease of each dynamic secret; the leases and the token are revoked at the end.
"""
