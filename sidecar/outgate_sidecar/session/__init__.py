"""The session: one pod's policy, state and records, and their files on the sidecar's volume.

`Session` applies events. The journal spools sealed records until review has stored them, and the state file restores
labels, approvals and budget usage after a restart.
"""
