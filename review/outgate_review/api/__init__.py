"""The HTTP API for users, and the operations behind it, which the page also calls.

`routes` maps requests to operations. `operations`, `records`, `stores`, `tasks` and `overview` implement them, and each
checks the caller's permissions itself.
"""
