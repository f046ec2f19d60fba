"""The addresses of servers, as a recipe gives them."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from treadle.recipe.sections.values import listed


def _check_addresses(urls: tuple[str, ...]) -> tuple[str, ...]:
    """Return the addresses if there are any, and no two are the same. A message never shows a path."""
    if not urls:
        raise ValueError("should have at least one address")
    numbers: dict[object, int] = {}
    for number, url in enumerate(urls, 1):
        if re.search(r",https?://", url):
            raise ValueError("several addresses go in a list, as in [http://127.0.0.1:8000,http://127.0.0.1:8001]")
        parts = urlsplit(url)
        host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        first = numbers.setdefault((host, port, parts.path.rstrip("/").removesuffix("/v1")), number)
        if first != number:
            raise ValueError(f"addresses {first} and {number} are one server, at {parts.netloc}; remove either")
    return urls


ServerAddresses = Annotated[
    tuple[Annotated[str, Field(pattern=r"^https?://[^/\s@]+(/\S*)?$")], ...],
    BeforeValidator(listed),
    AfterValidator(_check_addresses),
]
