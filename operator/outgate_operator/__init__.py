"""The Kubernetes operator: admission webhooks, policy status, the policy feed and the node agent.

Replicas are identical and elect no leader. In each one, `watcher` synchronizes a `PolicyCache` with the API server, and
`admission`, `feed` and `status` read that cache. `server` starts them. `node` is a separate process.

The *feed* is the WebSocket on which a sidecar receives its policy, as *envelopes*. A *manifest* in an envelope is the
policy's JSON with ceilings applied and ConfigMaps inlined. A *revision* is a Kubernetes `resourceVersion`. A cache is
*fresh* while its last comparison with the API server is younger than its TTL, and *stale* afterwards.
"""
