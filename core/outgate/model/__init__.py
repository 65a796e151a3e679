"""The schema of an `AgentPolicy`. One set of structs provides validation, JSON encoding and the CRD's schema."""
