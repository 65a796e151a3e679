"""`outgate doctor`'s checks of review's dependencies. They run in review's container and send no notifications."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from slack_sdk.errors import SlackApiError
from slack_sdk.web.async_client import AsyncWebClient
from yarl import URL

from outgate.checks import Check, create_failed_check, create_ok_check, create_warning_check
from outgate.tls import create_client_context
from outgate_review.config import ChannelConfig, OidcConfig, ReviewConfig, SlackConfig, read_secret
from outgate_review.errors import RequestError, StartupError
from outgate_review.http_client import open_http_client
from outgate_review.page.oidc import LoginState, OidcClient

_TIMEOUT_SECONDS = 5


async def check_review(config: ReviewConfig) -> AsyncIterator[Check]:
    metrics_url, timeout = f"http://127.0.0.1:{config.listen.metrics}", aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(metrics_url, timeout=timeout) as local:
        database, backlog = await _check_database(local)
    yield database
    async with open_http_client(_TIMEOUT_SECONDS) as http:
        checks = [_check_channel(channel, http, backlog.get(channel.name, 0)) for channel in config.channels]
        for check in await asyncio.gather(*checks, *([_check_login(config.oidc, http)] if config.oidc else [])):
            yield check
    if not config.channels:
        yield create_warning_check(
            "channels", "There is none, so nobody is told of a held action.", "Set review.channels."
        )


async def _check_database(local: aiohttp.ClientSession) -> tuple[Check, dict[str, int]]:
    """Return the check's result, and the number of overdue notifications of each channel."""
    try:
        async with local.get("/ready", raise_for_status=True), local.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
    except aiohttp.ClientError, OSError:
        fix = "Review's log has the cause. Check the database, and the Secret in review.database."
        return create_failed_check("database", "Review cannot read it.", fix), {}
    due = (sample for family in families if family.name == "outgate_review_outbox_due" for sample in family.samples)
    return create_ok_check("database", "Review can read it."), {
        sample.labels["channel"]: int(sample.value) for sample in due
    }


async def _check_channel(channel: ChannelConfig, http: aiohttp.ClientSession, backlog_count: int) -> Check:
    """Report only the host and the error type, since a URL's path or a library's message can contain a secret."""
    name, endpoint = f"channel {channel.name}", channel.webhook or channel.pagerduty
    url = endpoint.url if endpoint else channel.slack.api_url if channel.slack else ""
    host = URL(url).host
    try:
        if channel.slack:
            await _check_slack(channel.slack, http)
        elif channel.pagerduty:
            read_secret(channel.pagerduty.routing_key_file)
            (await http.head(url)).release()
        elif channel.webhook:
            read_secret(channel.webhook.secret_file)
            (await http.head(url, ssl=create_client_context(ca_file=channel.webhook.ca_file))).release()
    except SlackApiError as error:
        reply = getattr(error.response, "data", None)
        detail = f"Slack answered {reply.get('error') if isinstance(reply, dict) else 'with no JSON'}."
        return create_failed_check(name, detail, "Put the app's bot token in slack.tokenFile.")
    except aiohttp.ClientSSLError:
        return create_failed_check(
            name, f"The certificate of {host} is not trusted.", "Correct the URL, or set the channel's caFile."
        )
    except (StartupError, FileNotFoundError) as error:
        return create_failed_check(name, f"{error}.", "Fill that key of a Secret that review.secrets names.")
    except (aiohttp.ClientError, OSError) as error:
        fix = "Correct the URL, or let review's pods reach that host."
        return create_failed_check(name, f"{host} cannot be reached ({type(error).__name__}).", fix)
    if backlog_count:
        return create_warning_check(
            name, f"{host} answers, but has not taken {backlog_count} notices.", "Review's log has what it said."
        )
    return create_ok_check(name, f"{host} answers, and no notice is waiting.")


async def _check_slack(settings: SlackConfig, http: aiohttp.ClientSession) -> None:
    read_secret(settings.signing_secret_file)
    client = AsyncWebClient(
        read_secret(settings.token_file), base_url=settings.api_url, session=http, retry_handlers=[]
    )
    await client.auth_test()


async def _check_login(settings: OidcConfig, http: aiohttp.ClientSession) -> Check:
    try:
        await OidcClient(settings, "", http).build_login_url(LoginState("/"))
    except (RequestError, StartupError, OSError) as error:
        return create_failed_check(
            "page login", f"{error}", "Check review.oidc, and that review's pods can reach the issuer."
        )
    return create_ok_check("page login", f"{settings.issuer} answers.")
