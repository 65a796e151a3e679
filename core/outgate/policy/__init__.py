"""The data structures of a compiled policy, independent of protocol: rules, their index, patterns and decisions.

A *variant* is one way in which a server may interpret an action. A *finding* is a validation error or warning.
`outgate.loader` builds these structures from YAML.
"""
