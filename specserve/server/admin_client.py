"""Talks to a running server's admin routes."""

import json
import os
import ssl
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from specserve.errors import ConfigError

ADMIN_KEY_VARIABLE = "SPECSERVE_ADMIN_KEY"
CERTIFICATE_VARIABLE = "SPECSERVE_CLIENT_CERT"
_SERVED_BY = {"rollouts": "`specserve deploy`", "drafters": "`specserve serve` or `deploy` that can load drafters"}


def _tls() -> ssl.SSLContext:
    """It trusts the system's authorities, or those in OpenSSL's SSL_CERT_FILE."""
    context = ssl.create_default_context()
    if certificate := os.environ.get(CERTIFICATE_VARIABLE):
        try:
            context.load_cert_chain(certificate)
        except OSError as error:
            raise ConfigError(f"{CERTIFICATE_VARIABLE} must name a certificate with its key: {error}") from error
    return context


def ask(url: str, route: str, order: dict[str, Any] | None = None) -> dict[str, Any]:
    """The route's answer, after the order has been carried out."""
    if not url.lower().startswith(("http://", "https://")):
        raise ConfigError(f"the URL must start with http:// or https://, got {url!r}")
    key = os.environ.get(ADMIN_KEY_VARIABLE, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError(f"set {ADMIN_KEY_VARIABLE} to the key that the server was started with")
    request = Request(
        f"{url.rstrip('/').removesuffix('/v1')}/admin/{route}", json.dumps(order).encode() if order else None
    )
    request.add_unredirected_header("Authorization", f"Bearer {key}")
    tls = _tls() if request.type == "https" else None
    try:
        try:
            with urlopen(request, timeout=None if order else 30, context=tls) as response:
                status: dict[str, Any] = json.load(response)
                return status
        except HTTPError as error:
            message = (
                f"this is not a {_SERVED_BY[route]}" if error.code == 404 else json.load(error)["error"]["message"]
            )
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"cannot talk to {url}: {error}") from error
    raise ConfigError(message)
