"""`outgate demo`: a scripted agent and a stub helpdesk around a real local deployment."""
