"""The front end for `postgres` rules: a PostgreSQL server to the agent, and a client to the real server.

`frontend` answers the agent's start-up, and `login` opens the server connection. `session` turns the agent's messages
into actions. `pipeline` sends what is admitted and relays the responses, and `transaction` has the server enforce the
decision. A *hidden* statement is one that the sidecar adds, and whose responses the agent does not receive.
"""
