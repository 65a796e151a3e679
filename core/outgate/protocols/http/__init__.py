"""HTTP and HTTPS. An action is one request, and a *variant* is a (method, path) that a server may interpret it as."""
