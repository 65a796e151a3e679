"""Notification channels. Each implements `NotificationChannel` in one module, and `outbox` delivers to them."""

import aiohttp

from outgate_review.channels.channel import NotificationChannel
from outgate_review.config import ChannelConfig
from outgate_review.context import ReviewContext


def create_channel(context: ReviewContext, settings: ChannelConfig, http: aiohttp.ClientSession) -> NotificationChannel:
    """Create the channel. Its module is imported here, so that unused client libraries are not loaded."""
    if settings.slack:
        from outgate_review.channels.slack import SlackChannel

        return SlackChannel(context, settings.name, settings.slack, http)
    if settings.pagerduty:
        from outgate_review.channels.pagerduty import PagerDutyChannel

        return PagerDutyChannel(context, settings.pagerduty, http)
    from outgate_review.channels.webhook import WebhookChannel

    assert settings.webhook
    return WebhookChannel(context, settings.name, settings.webhook, http)
