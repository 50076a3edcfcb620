"""Speaks to the coordinator over HTTP."""

import io
import ipaddress
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
from pydantic import BaseModel, ValidationError
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies, requote_uri

from muster.core.config.bundle import MAX_PACKED_BYTES, Bundle
from muster.core.http.token import BadToken, read_token, token_file
from muster.core.protocol import messages
from muster.core.protocol.messages import Dispatch, Forgotten, Message
from muster.core.protocol.status import Status
from muster.core.system.errors import ConfigError, MusterError

log = logging.getLogger(__name__)

Reply = TypeVar("Reply", bound=BaseModel)

CHUNK_BYTES = 2**20
"""The size of an upload's chunks. Proxies commonly refuse a larger body."""

_CONNECT_SECONDS = 3.0
_REPLY_SECONDS = 10.0
_REMIND_SECONDS = 15.0


class Unreachable(MusterError):
    """The coordinator did not answer in the time allowed."""


class Client:
    """The `Link` over HTTP. Every route is safe to repeat, so a request is retried for `patience_seconds`."""

    def __init__(
        self,
        url: str,
        folder: Path | None,
        patience_seconds: float = 0,
        pause: Callable[[float], object] = time.sleep,
    ) -> None:
        self.url = _normalize(url)
        self.token = read_token(folder)
        self._folder = folder
        self._patience_seconds = patience_seconds
        self._pause = pause
        self._local = threading.local()
        self._options: dict[str, Any] = {
            "verify": os.environ.get("REQUESTS_CA_BUNDLE") or True,
            "proxies": get_environ_proxies(self.url) if _may_use_proxy(self.url) else {},
        }

    def join(self, message: messages.Join) -> messages.Welcome:
        return self._post("join", message, messages.Welcome)

    def ready(self, message: messages.Ready) -> Dispatch:
        return self._post("ready", message, Dispatch)

    def poll(self, message: messages.Poll) -> Dispatch:
        return self._post("poll", message, Dispatch, wait_seconds=message.wait_seconds)

    def heartbeat(self, message: messages.Heartbeat) -> Dispatch:
        return self._post("heartbeat", message, Dispatch, retry=False)

    def recovery(self, message: messages.FromWorker) -> messages.Recovery:
        return self._post("recovery", message, messages.Recovery)

    def leave(self, message: messages.Leave) -> Dispatch:
        return self._post("leave", message, Dispatch, retry=False)

    def stop(self, message: messages.Stop) -> Dispatch:
        return self._post("stop", message, Dispatch)

    def status(self) -> Status:
        return self._parse(self._request("GET", "status"), Status)

    def code(self, sha256: str) -> Bundle:
        """Fetch the config's folder, and refuse it unless it has this hash."""
        name = f"The code from {self.url}"
        bundle = Bundle.verified(self._request("GET", f"code/{sha256}"), sha256, name)
        if not bundle.is_within_limits:
            raise ConfigError(f"{name} has more or larger files than a config's folder may, so none of it was run.")
        return bundle

    def download(self, name: str) -> bytes:
        return self._request("GET", f"files/{name}")

    def upload(self, name: str, data: bytes) -> None:
        for offset in range(0, len(data), CHUNK_BYTES):
            chunk = data[offset : offset + CHUNK_BYTES]
            self._request("PUT", f"files/{name}?offset={offset}&size={len(data)}", chunk)

    def _post(self, route: str, message: Message, reply: type[Reply], **options: Any) -> Reply:
        body = message.model_dump_json().encode()
        return self._parse(self._request("POST", route, body, **options), reply)

    def _parse(self, body: bytes, reply: type[Reply]) -> Reply:
        try:
            return reply.model_validate_json(body)
        except ValidationError:
            raise ConfigError(
                f"What answers at {self.url} is no coordinator of this Muster version. It said: {body[:80]!r}"
            ) from None

    def _request(
        self, method: str, route: str, body: bytes | None = None, wait_seconds: float = 0, retry: bool = True
    ) -> bytes:
        first_failure = next_reminder = None
        delay = 0.05
        while True:
            try:
                return self._attempt(method, route, body, wait_seconds)
            except Unreachable as problem:
                now = time.monotonic()
                first_failure = first_failure or now
                next_reminder = next_reminder or now + 1
                if not retry or now - first_failure >= self._patience_seconds:
                    waited = f" for {now - first_failure:.0f} s" if now > first_failure else ""
                    raise Unreachable(f"No coordinator answered at {self.url}{waited}: {problem}") from None
                if now >= next_reminder:
                    log.warning("Waiting for the coordinator at %s: %s", self.url, problem)
                    next_reminder = now + _REMIND_SECONDS
            self._pause(delay)
            delay = min(2 * delay, 1.0)

    def _attempt(self, method: str, route: str, body: bytes | None, wait_seconds: float) -> bytes:
        if self.token is None or route.startswith(("join", "status", "code/")):
            self.token = read_token(self._folder)  # the next run may come with a new one
        if self.token is None:
            raise Unreachable(f"there is no token file {token_file(self._folder)} yet")
        try:
            timeout = (_CONNECT_SECONDS, wait_seconds + _REPLY_SECONDS)
            response = self._adapter().send(self._prepare(method, route, body), timeout=timeout, **self._options)
            content = _read_code(response) if route.startswith("code/") else response.content
        except requests.RequestException as error:
            if isinstance(error, requests.exceptions.SSLError) and "CERTIFICATE" in str(error):
                raise ConfigError(
                    f"The certificate of {self.url} is not trusted: {_root_cause(error)}. "
                    "Set REQUESTS_CA_BUNDLE to the file of the authority that signed it."
                ) from None
            raise Unreachable(_root_cause(error)) from None
        except OSError as error:  # requests could not open the certificates
            raise ConfigError(f"{error}. Check REQUESTS_CA_BUNDLE.") from None
        if response.raw.length_remaining:  # urllib3 1.26 does not raise
            raise Unreachable(f"its reply was cut short after {len(content):,} bytes")
        if response.status_code == 200:
            return content
        raise self._refusal(response, content, route)

    def _refusal(self, response: requests.Response, content: bytes, route: str) -> Exception:
        try:
            reason = json.loads(content)["error"]
        except (ValueError, LookupError, TypeError):  # a proxy's answer, or another program's
            reason = f"HTTP {response.status_code} {response.reason}"
        match response.status_code:
            case _ if response.is_redirect:
                return ConfigError(f"{self.url} redirects to {response.headers['Location']}. Give the final URL.")
            case 404 if route.startswith("files/"):
                return FileNotFoundError(reason)
            case 401:
                return BadToken(f"{self.url} refused the token in {token_file(self._folder) or 'MUSTER_TOKEN'}.")
            case 409:
                return ConfigError(f"The coordinator refused this worker: {reason}")
            case 410:
                return Forgotten(reason)
            case 502 | 503 | 504:
                return Unreachable(reason)
        return MusterError(f"{self.url}/v1/{route} answered: {reason}")

    def _adapter(self) -> HTTPAdapter:
        """Return this thread's connection. Each has its own, so that a heartbeat never queues behind a long poll.

        A `Session` would add only what is unwanted here, such as cookies and redirects, and cost a third more.
        """
        if not hasattr(self._local, "adapter"):
            self._local.adapter = HTTPAdapter()
        return self._local.adapter  # type: ignore[no-any-return]

    def _prepare(self, method: str, route: str, body: bytes | None) -> requests.PreparedRequest:
        request = requests.PreparedRequest()
        request.method, request.url = method, requote_uri(f"{self.url}/v1/{route}")
        request.prepare_headers({"Authorization": f"Bearer {self.token}"})
        # Bytes must be sent whole within the first timeout. A stream gets it anew for each block.
        request.prepare_body(io.BytesIO(body) if body and method == "PUT" else body, None)
        return request


def _read_code(response: requests.Response) -> bytes:
    """Read a reply that holds a bundle, and give up as soon as it is larger than any can be."""
    content = bytearray()
    for chunk in response.iter_content(2**16):
        content += chunk
        if len(content) > MAX_PACKED_BYTES:
            response.close()
            raise ConfigError(f"{response.url} sends more than {MAX_PACKED_BYTES >> 20} MB, so none of it was run.")
    return bytes(content)


def _normalize(url: str) -> str:
    full = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(full)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return full.rstrip("/")
    except ValueError:
        pass
    raise ConfigError(f"{url!r} is not a coordinator's URL. Write it as http://HOST:PORT.")


def _may_use_proxy(url: str) -> bool:
    """Return True for HTTPS to another machine. Plain HTTP takes no proxy, which could read the token."""
    parts = urlsplit(url)
    return parts.scheme == "https" and not is_loopback(parts.hostname or "")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _root_cause(error: BaseException) -> str:
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return str(error) or type(error).__name__
