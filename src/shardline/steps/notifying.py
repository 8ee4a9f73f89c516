"""Delivers a message to a JSON webhook, or through Apprise to a chat service or by e-mail.

The address is a secret, so it never appears in an error.
"""

import html
import json
import logging
import re
import time
import urllib.error
import urllib.request
from typing import Any

from typing_extensions import override

from shardline.base.errors import InputError, ShardlineError, require_extra

_ATTEMPTS, _TIMEOUT_SECONDS, _LONGEST_WAIT = 3, 10, 60
_JSON_WEBHOOK = re.compile(r"https?://(?!(discord(app)?\.com|chat\.googleapis\.com)/)[!-~]+")
"""Discord and Google Chat take only payloads of their own."""
_OF_APPRISE = re.compile(r"[a-z][a-z0-9]+://[!-~]+")
_TEAMS_PATH = "/triggers/manual/paths/invoke"
_HEADERS = {"Content-Type": "application/json", "User-Agent": "Shardline"}


def require_valid(address: str) -> None:
    """Raises InputError unless a message could be sent to an address."""
    if not (
        _JSON_WEBHOOK.fullmatch(address) or (_OF_APPRISE.fullmatch(address) and _apprise(address))
    ):
        raise InputError(
            "notify.webhook should be an address that starts with https://, one of Apprise's such "
            "as mailtos://, or the whole path of a file that holds one."
        )


def send(address: str, text: str, fields: dict[str, object]) -> None:
    """Sends a text, and to a JSON webhook also the fields. Raises ShardlineError if that fails."""
    # A label such as @everyone, <users/all> or [a](link) must stay text. The mark is invisible.
    inert = re.sub(r"[@<\]]", "\\g<0>\u200b", text)
    if not _JSON_WEBHOOK.fullmatch(address):
        if not _apprise(address).notify(
            inert, f"Shardline: {fields['status']}", body_format="text"
        ):
            raise ShardlineError("the service did not take the message")
        return
    # Slack shows `text`, and would treat a label like <!channel> as a command.
    message = {"text": html.escape(text, quote=False), "mrkdwn": False} | fields
    if _TEAMS_PATH in address:  # Teams shows only a card.
        block = {"type": "TextBlock", "text": inert, "wrap": True}
        card = {"type": "AdaptiveCard", "version": "1.2", "body": [block]}
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
        message |= {"type": "message", "attachments": [attachment]}
    _post(address, message)


def _apprise(address: str) -> Any:
    """Returns an Apprise client for an address. It is empty if Apprise does not know the kind."""
    require_extra("notify")
    import apprise

    logging.getLogger("apprise").disabled = True  # Its warnings quote the address.
    return apprise.Apprise(address)


class _PostRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Follows a redirect with the same POST. By default urllib would send an empty GET."""

    @override
    def redirect_request(
        self, req: urllib.request.Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request | None:
        if not newurl.startswith(("https://", f"{req.type}://")):  # Never from https to http.
            return None
        return urllib.request.Request(newurl, req.data, req.headers)


def _post(address: str, message: dict[str, object]) -> None:
    body, wait = json.dumps(message).encode(), 0
    opener = urllib.request.build_opener(_PostRedirectHandler)
    for attempt in range(_ATTEMPTS):
        time.sleep(max(attempt, wait))
        try:
            with opener.open(
                urllib.request.Request(address, body, _HEADERS), timeout=_TIMEOUT_SECONDS
            ):
                return
        except urllib.error.HTTPError as error:
            problem = f"it answered with {error.code}"
            asked = error.headers.get("Retry-After", "")
            wait = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0
            if error.code < 500 and error.code != 429:
                break
        except Exception as error:  # noqa: BLE001 - Error messages may quote the secret URL.
            problem = type(getattr(error, "reason", error)).__name__
    raise ShardlineError(problem)
