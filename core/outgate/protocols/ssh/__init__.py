"""SSH. An action is one channel, or one file operation of an sftp channel.

A command is *plain* if every POSIX shell runs it as one program whose arguments follow from its text alone. A
*pipeline* is one or more *stages* joined by `|`. A stage is a plain command that may also have globs, `2>&1` and
`2>/dev/null`. Any other command is a *script*.
"""
