"""Who may use a server: the holder of its API key or, if it has none, programs on its own machine."""

import hmac
import ipaddress
import urllib.parse
from collections.abc import Mapping

from treadle.serving.errors import ApiError


def is_loopback(host: str) -> bool:
    """Return whether a name or an address surely means this machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_access(headers: Mapping[str, str], api_key: str | None) -> None:
    """Refuse a request without the key. With no key, refuse one that a foreign web page has made a browser send."""
    if api_key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), api_key.encode()):
            message = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")
        return
    # A page can point its own name at 127.0.0.1, but the browser still sends that name.
    if not _names_loopback(f"//{headers.get('host', '')}"):
        raise ApiError(403, "A server without an API key answers only as localhost or a loopback address")
    if "origin" in headers and not _names_loopback(headers["origin"]):
        raise ApiError(403, "A server without an API key does not answer web pages")


def check_content_type(headers: Mapping[str, str]) -> None:
    """Refuse a body that is not declared as JSON. A browser sends any form without asking the server first."""
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body as JSON, with the header `Content-Type: application/json`")


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urllib.parse.urlsplit(url).hostname or "")
    except ValueError:
        return False
