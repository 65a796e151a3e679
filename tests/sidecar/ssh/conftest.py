from tests.support.sshd import box_fixture  # noqa: F401
