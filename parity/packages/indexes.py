"""The package indexes that the user has configured, for uv or for pip, and the releases that they publish."""

import configparser
import logging
import os
import re
import sys
import tomllib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from packaging.version import Version

from parity.errors import UsageError

_PYPI = "https://pypi.org/simple"
_UV_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_NO_INDEX")
_LACKS_IT = (403, 404)
"""Some indexes answer 403 for a package that they do not have."""


@dataclass
class Indexes:
    default: str | None = _PYPI
    extra: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    from_pip: bool = False

    def uv_flags(self) -> list[str]:
        """uv reads its own settings, but not pip's."""
        return ["--no-index"] if self.from_pip and not self.default else []

    def uv_env(self) -> dict[str, str]:
        """Through the environment, since an index's address may hold a password."""
        if not self.from_pip:
            return {}
        env = {"UV_EXTRA_INDEX_URL": " ".join(self.extra), "UV_FIND_LINKS": ",".join(self.links)}
        env |= {"UV_INDEX_URL": self.default or "", "UV_INDEX_STRATEGY": "unsafe-best-match"}  # As pip resolves.
        return {name: value for name, value in env.items() if value and name not in os.environ}


def _true(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _uv_files() -> dict[str, Any]:
    if _true(os.environ.get("UV_NO_CONFIG")):
        return {}
    nearby = [folder / name for folder in (Path.cwd(), *Path.cwd().parents) for name in ("uv.toml", "pyproject.toml")]
    given = [Path(path) for path in [os.environ.get("UV_CONFIG_FILE")] if path]
    for path in given or [*nearby, _config_home() / "uv/uv.toml", Path("/etc/uv/uv.toml")]:
        try:
            values = tomllib.loads(path.read_text())
        except (OSError, ValueError):
            continue
        values = values.get("tool", {}).get("uv", {}) if path.name == "pyproject.toml" else values
        values |= values.get("pip", {})
        if values.keys() & {"index", "index-url", "extra-index-url", "find-links", "no-index"}:
            return values
    return {}


def _named(text: str) -> tuple[str, str]:
    """Of NAME=URL, or of a URL alone."""
    name, _, url = text.partition("=")
    return (name, url) if url and "/" not in name else ("", text)


def _with_login(index: dict[str, Any]) -> str:
    prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', (index.get('name') or '').upper())}"
    login = [quote(os.environ.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD")]
    url: str = index["url"]
    return url.replace("://", f"://{':'.join(login)}@", 1) if any(login) and "@" not in url else url


def _from_uv() -> Indexes | None:
    values, env = _uv_files(), os.environ
    if not values and not any(env.get(name) for name in _UV_VARIABLES):
        return None
    listed: list[dict[str, Any]] = [
        *({"name": name or None, "url": url} for name, url in map(_named, env.get("UV_INDEX", "").split())),
        *(
            {"name": name, "url": url, "default": True}
            for name, url in map(_named, env.get("UV_DEFAULT_INDEX", "").split())
        ),
        *(index for index in values.get("index", []) if not index.get("explicit")),
    ]
    flat = [_with_login(index) for index in listed if index.get("format") == "flat"]
    named = [index | {"url": _with_login(index)} for index in listed if index.get("format") != "flat"]
    default = None if env.get("UV_DEFAULT_INDEX") else env.get("UV_INDEX_URL") or values.get("index-url")
    default = default or next((index["url"] for index in named if index.get("default")), _PYPI)
    extra = env.get("UV_EXTRA_INDEX_URL", "").split() + values.get("extra-index-url", [])
    extra += [index["url"] for index in named if not index.get("default")]
    links = [*filter(None, env.get("UV_FIND_LINKS", "").split(",")), *values.get("find-links", []), *flat]
    only_flat = any(index.get("default") and index.get("format") == "flat" for index in listed)
    no_index = _true(env.get("UV_NO_INDEX") or values.get("no-index")) or (only_flat and not extra)
    return Indexes(None if no_index else extra.pop() if only_flat else default, extra, links)


def _from_pip() -> Indexes:
    parser = configparser.RawConfigParser(strict=False)
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", Path.home() / ".pip/pip.conf", _config_home() / "pip/pip.conf"]
    files += [Path(sys.prefix, "pip.conf"), os.environ.get("PIP_CONFIG_FILE", "")]
    try:
        parser.read([] if files[-1] == os.devnull else list(map(str, files)))
    except configparser.Error:
        parser.clear()

    def setting(name: str) -> str:
        stored = parser.get("install", name, fallback=parser.get("global", name, fallback=""))
        return os.environ.get("PIP_" + name.upper().replace("-", "_"), stored)

    if _true(setting("no-index")):
        return Indexes(None, [], setting("find-links").split(), from_pip=True)
    return Indexes(
        setting("index-url") or _PYPI, setting("extra-index-url").split(), setting("find-links").split(), True
    )


def configured() -> Indexes:
    """uv's settings where there are any, else pip's."""
    return _from_uv() or _from_pip()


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
