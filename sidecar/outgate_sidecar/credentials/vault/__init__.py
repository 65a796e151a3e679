"""The Vault backend: `backend` reads secrets, `auth` manages the token, and `api` runs `transport` in threads."""
