"""The kinds of credential. Each is the struct of its settings, and declares the facts that the core needs of it.

`outgate.model.credentials.Injection` is the table of kinds. The sidecar has a module of the same name for each.
"""
