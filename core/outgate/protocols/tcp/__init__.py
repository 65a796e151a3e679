"""Any other protocol over TCP. An action is one connection, whose data is not parsed."""
