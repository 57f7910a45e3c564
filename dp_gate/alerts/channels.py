"""Hand a page to apprise, without letting a channel's URL reach a log or an error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dp_gate.alerts.pages import Page
from dp_gate.errors import PolicyError
from dp_gate.policy.alerts import Channel
from dp_gate.policy.fields import resolve

_TYPES = {"critical": "failure", "warning": "warning", "info": "info"}
_TALKATIVE = ("apprise", "urllib3", "requests", "requests_oauthlib", "oauthlib")


def notify(channel: Channel, page: Page) -> str | None:
    """None if the receiver took the page; else what went wrong."""
    import apprise

    try:
        url = resolve(channel.url)
    except PolicyError:
        return f"the environment variable {channel.url.env} is not set"
    asset = apprise.AppriseAsset(
        app_id="dp-gate", app_desc="dp-gate", image_url_mask="", image_url_logo="", async_mode=False
    )
    try:
        with _silence():
            services = apprise.Apprise(asset=asset)
            if not services.add(url) or len(services) != 1:
                return f"{channel.url.env} does not hold one URL that apprise understands"
            taken = services.notify(
                title=page.title,
                body=fit(services[0], page),
                notify_type="success" if page.phase == "resolved" else _TYPES[page.severity],
                body_format="text",
            )
    except Exception as error:  # A plugin's message may quote the URL.
        return f"apprise raised {type(error).__name__}"
    return None if taken else "the receiver did not answer, or did not accept it"


def fit(service: Any, page: Page) -> str:
    """Set a service up for one page, and return the body to give it."""
    if service.secure_protocol != "pagerduty":
        return page.body
    service.dedup = page.key
    service.action = "resolve" if page.phase == "resolved" else "trigger"
    service.click = page.run_url or service.click
    service.details.update(page.sections)  # The summary is cut at 1,024 characters.
    return next(iter(page.sections.values()))


@contextmanager
def _silence() -> Iterator[None]:
    """These libraries log URLs, and even apprise's masked ones show the tokens in their path."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    names = [n for n in list(logging.root.manager.loggerDict) if n.split(".")[0] in _TALKATIVE]
    for name in names:
        logging.getLogger(name).addFilter(drop)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).removeFilter(drop)
