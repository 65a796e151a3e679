"""The review service: stores sessions, records and cards, notifies approvers, and sends their answers to sidecars.

An *approval* is a card with its state. A *vote* is one user's answer to it. A *notification* is a message to a channel
about it. A *job* is the set of sessions of one Kubernetes Job, which share labels, budgets and a revocation.

The packages are layers, and each imports only those after it: `page`, `api`, `channels` and `sidecars`, `approvals` and
`audit`, `db`. `service` assembles them, and `cluster` and `local` are the entry points.
"""
