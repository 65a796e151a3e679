"""The subset of git's wire protocol that a decision needs, shared by the HTTP and SSH protocols."""
