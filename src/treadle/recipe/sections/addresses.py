"""The addresses of servers, as a recipe gives them."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator

from treadle.recipe.sections.values import listed

ADDRESS = re.compile(r"https?://[^/\s@]+(/\S*)?")


def _check_addresses(given: Any) -> Any:
    """Return an address, or a list of different ones, as it was given. A message never shows a path."""
    urls = listed(given)
    if not urls:
        raise ValueError("should have at least one address")
    numbers: dict[object, int] = {}
    for number, url in enumerate(urls, 1):
        if re.search(r"[,\s]https?://", str(url)):
            raise ValueError("several addresses go in a list, as in [http://127.0.0.1:8000,http://127.0.0.1:8001]")
        if not isinstance(url, str) or not ADDRESS.fullmatch(url):
            which = f"address {number} " if len(urls) > 1 else ""
            raise ValueError(f"{which}should be like http://127.0.0.1:8000, without a user name or password")
        parts = urlsplit(url)
        host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        first = numbers.setdefault((host, port, parts.path.rstrip("/").removesuffix("/v1")), number)
        if first != number:
            raise ValueError(f"addresses {first} and {number} are one server, at {parts.netloc}; remove either")
    return given


ServerAddresses = Annotated[str | tuple[str, ...], BeforeValidator(_check_addresses)]
