"""One module per subcommand. Each defines `command` and is imported only when invoked.

Modules import heavy dependencies inside functions, because `outgate --help` imports all of them.
"""
