import pytest

from tests.support.postgres import postgres_fixture  # noqa: F401
from tests.support.review_channels import WebhookReceiver
from tests.support.review_replica import ReviewInstallation, create_database


@pytest.fixture
def database(request):
    """PostgreSQL's URL, or None for SQLite."""
    return request.getfixturevalue("postgres") if getattr(request, "param", "") == "postgres" else None


@pytest.fixture
async def install(database, tmp_path):
    async with ReviewInstallation(await create_database(database) if database else tmp_path / "review.db") as install:
        yield install


@pytest.fixture
async def review(install):
    return await install.start_replica()


@pytest.fixture
async def receiver(tmp_path):
    async with WebhookReceiver(tmp_path) as receiver:
        yield receiver
