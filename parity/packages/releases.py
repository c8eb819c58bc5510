"""The published releases of a package."""

import logging
import re
from collections import defaultdict
from typing import Any
from urllib.parse import urlsplit

from packaging.version import Version

from parity.errors import UsageError
from parity.packages.indexes import configured

_LACKS_IT = (403, 404)
"""Some indexes answer 403 for a package that they do not have."""


def _files(package: str) -> tuple[list[Any], list[str]]:
    """With what the indexes that had none answered."""
    import httpx2
    from unearth import PackageFinder
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    indexes, answers = configured(), []
    urls = [indexes.default, *indexes.extra] if indexes.default else []

    def check(response: Any) -> None:
        if response.is_error:
            answers.append(f"{response.url.host or response.url.path} answered {response.status_code}")
            if response.status_code not in _LACKS_IT:  # A list with holes would send a bisection astray.
                raise UsageError(f"cannot read the package index: {answers[-1]} {response.reason_phrase}.")

    class Client(PyPIClient):
        def get(self, *args: Any, **kwargs: Any) -> Any:
            """PEP 592 lets the mark of a yanked file go without a value, and unearth misses it then."""
            page = super().get(*args, **kwargs)
            text, kind = (
                re.sub(r"data-yanked(?=[\s>])(?!\s*=)", 'data-yanked=""', page.text),
                page.headers.get("Content-Type", ""),
            )
            return httpx2.Response(page.status_code, headers={"Content-Type": kind}, text=text, request=page.request)

    if not (urls or indexes.links):
        return [], ["no-index is set"]
    logging.getLogger("unearth").setLevel(logging.ERROR)
    unencrypted = [urlsplit(url).netloc.rpartition("@")[2] for url in urls + indexes.links if url.startswith("http:")]
    auth = MultiDomainBasicAuth(prompting=False, index_urls=urls + indexes.links)
    hooks = {"response": [check]}
    with Client(trusted_hosts=unencrypted, timeout=60, auth=auth, follow_redirects=True, event_hooks=hooks) as client:
        fetcher: Any = client
        finder = PackageFinder(fetcher, index_urls=urls, find_links=indexes.links, ignore_compatibility=True)
        try:
            return list(finder.find_all_packages(package, allow_yanked=True)), answers
        except (httpx2.HTTPError, OSError, ValueError) as error:
            raise UsageError(f"cannot reach the package index: {error}.") from None


def published(package: str, local: str | None = None) -> list[Version]:
    """Without pre-releases, and without releases whose files are all yanked. `local` is a build's label, as cu128."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", package):
        raise UsageError(f"--package {package!r} is not a package name.")
    files, answers = _files(package)
    if not files:
        said = f" ({'; '.join(answers)})" if answers else ""
        raise UsageError(f"the package index has no package named {package}{said}.")
    yanked: dict[Version, dict[str, bool]] = defaultdict(dict)
    for file in files:
        version, page = Version(file.version), file.link.comes_from or ""
        if not version.is_prerelease and local in (None, version.local):
            pages = yanked[version if local else Version(version.public)]
            pages[page] = pages.get(page, True) and file.link.is_yanked
    return sorted(version for version, pages in yanked.items() if not any(pages.values()))
