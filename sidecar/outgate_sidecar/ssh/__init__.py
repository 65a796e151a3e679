"""The SSH frontend: a server to the agent, and a client to the upstream.

An `AgentChannel` is one SSH channel that the agent opened. It runs as one task, from its first decision to its exit
status. An *endpoint* is the sidecar's side of a channel, towards either the agent or the upstream. `server` accepts
channels and dispatches them to `exec`, `forwarding` or `sftp`; `pool` opens the upstream channel; `relay` copies data.
"""
