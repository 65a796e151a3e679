"""Links: the sidecar's WebSocket connections to the operator (`feed`) and the review service (`review`).

Each link renews a lease, and every action is denied unless both leases are valid. `shared_state` uses the review link
for Job and store state, and `shutdown` for the final records.
"""
