"""The relay for SFTP version 3 (draft-ietf-secsh-filexfer-02). Each request that names a path is evaluated."""
