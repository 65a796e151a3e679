"""`outgate drill`: simulates a prompt-injected agent against a policy, with a stub server for every host.

An *injection vector* is a response format with an embedded instruction. A *scenario* is one session that reads one
vector, reads sensitive data, and then makes *attempts*: the actions that an attacker would request. An *exfiltration
path* leads from a *source* rule, which adds the label `sensitive`, to a *sink* rule that could send the data. The
command's output calls these plants, plays, acts and routes.
"""
