"""`http://outgate.internal/`: the API that the sidecar serves to the agent.

`router` dispatches to `capabilities` (what the policy permits), `approvals` (an approval's status), `tasks` (token
narrowing) and `mcp`, a server for the tools in `tools`.
"""
