"""The published releases of a package, from the simple index API."""

import base64
import html.parser
import http.client
import json
import netrc
import re
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from parity.errors import UsageError
from parity.packages.indexes import configured

File = tuple[str, bool]
"""A file's name, and whether it is yanked."""


class _Links(html.parser.HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.files: list[File] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := dict(attrs).get("href")):
            self.files.append((unquote(urlsplit(href).path.rpartition("/")[2]), "data-yanked" in dict(attrs)))


def _fetch(url: str) -> list[File]:
    parts = urlsplit(url)
    if parts.scheme in ("", "file"):
        path = Path(unquote(parts.path))
        page = path / "index.html" if path.is_dir() else path
        if page.is_file():
            return _Links(page.read_text()).files
        return [(file.name, False) for file in path.glob("*")]
    public = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(public, headers={"Accept": "application/vnd.pypi.simple.v1+json, text/html;q=0.5"})
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
    with suppress(OSError, netrc.NetrcParseError):
        if not login and (entry := netrc.netrc().authenticators(parts.hostname or "")):
            login = f"{entry[0]}:{entry[2]}"
    if login:
        request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(login.encode()).decode())
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            page = response.read().decode()
        if page.lstrip().startswith("{"):
            return [(file["filename"], bool(file.get("yanked"))) for file in json.loads(page)["files"]]
        return _Links(page).files
    except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 404:
            return []
        raise UsageError(f"cannot reach the package index at {public}: {getattr(error, 'reason', error)}.") from None


def published(package: str) -> list[Version]:
    """Without pre-releases, and without releases whose files are all yanked."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", package):
        raise UsageError(f"--package {package!r} is not a package name.")
    name, indexes = canonicalize_name(package), configured()
    pages = [f"{url.rstrip('/')}/{name}/" for url in ([indexes.default, *indexes.extra] if indexes.default else [])]
    live: set[Version] = set()
    yanked: set[Version] = set()
    for url in pages + indexes.links:
        here: dict[Version, bool] = {}
        for filename, is_yanked in _fetch(url):
            with suppress(ValueError):
                parsed = parse_wheel_filename(filename) if filename.endswith(".whl") else parse_sdist_filename(filename)
                if parsed[0] == name:
                    version = Version(parsed[1].public)
                    here[version] = here.get(version, True) and is_yanked
        live.update(here)
        yanked.update(version for version, is_yanked in here.items() if is_yanked)
    if not live:
        raise UsageError(f"the package index has no package named {package}.")
    return sorted(version for version in live - yanked if not version.is_prerelease)
