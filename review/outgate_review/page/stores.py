"""The pages of stores, and the overview."""

from aiohttp import web

from outgate_review.api import stores
from outgate_review.api.overview import build_overview
from outgate_review.api.routes import OverviewQuery
from outgate_review.auth import Permission
from outgate_review.db.store_writes import get_namespace
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.page.fields import parse_values
from outgate_review.page.login import create_redirect
from outgate_review.page.rendering import PageRequest
from outgate_review.schemas import StoreReviewRequest


async def show_stores(page: PageRequest) -> web.Response:
    return await page.render("stores", stores=await stores.list_stores(page.operations))


async def show_store(page: PageRequest, error: RequestError | None = None) -> web.Response:
    """The list does not refresh itself, so that no write is added to it while the user is selecting."""
    store = await stores.get_store(page.operations, _get_store_id(page))
    can_review = await page.operations.has_permission(Permission.REVIEW_STORES, get_namespace(store.id))
    return await page.render(
        "store",
        error.reason.status if error else 200,
        store=store,
        can_review=can_review,
        error=error,
        is_confirmed="reviewed" in page.request.query,
    )


async def review_writes(page: PageRequest) -> web.Response:
    checked = [name.removeprefix("write-") for name in page.fields if name.startswith("write-")]
    numbers = page.fields["shown"].split() if "shown" in page.fields else checked
    try:
        if not numbers:
            raise RequestError(ErrorReason.MALFORMED, "tick the writes that you have reviewed")
        request = parse_values({"writes": numbers, "comment": page.fields.get("comment", "")}, StoreReviewRequest)
        store = await stores.review_writes(page.operations, _get_store_id(page), request)
    except RequestError as error:
        return await show_store(page, error)
    return create_redirect(f"/stores/{store.id}?reviewed")


async def show_overview(page: PageRequest) -> web.Response:
    period = page.parse_query(OverviewQuery).period
    unreviewed_stores = [store for store in await stores.list_stores(page.operations) if store.unreviewed]
    return await page.render(
        "overview",
        overview=await build_overview(page.operations, period),
        period=period,
        unreviewed_stores=unreviewed_stores,
    )


def _get_store_id(page: PageRequest) -> str:
    return "{namespace}/{name}".format_map(page.request.match_info)
