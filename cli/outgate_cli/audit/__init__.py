"""Record access and output for `outgate audit`, `replay` and `suggest`.

An *export* is a JSON Lines file of sealed records. An *identity* is a private key that decrypts them.
"""
