"""Lets a Muster run train on envs in this process. Copy this file: it needs only Python 3.7's standard library.

from muster_client import serve
serve([gym.make("CartPole-v1") for _ in range(16)], "http://127.0.0.1:7480")
"""

from __future__ import annotations

import base64
import contextlib
import http.client
import inspect
import json
import os
import socket
import sys
import time
import uuid
from typing import Any
from urllib.parse import urlsplit


class Refused(Exception):
    """The collector has refused a request, for the reason given."""


def serve(envs: Any, url: str = "http://127.0.0.1:7480", key: str | None = None, patience_seconds: float = 300) -> None:
    """Play an env, or a list of them, until the run ends. They may speak either Gym API.

    The key is by default MUSTER_SIMULATOR_KEY. A collector that is away for `patience_seconds` is a ConnectionError.
    """
    envs = list(envs) if isinstance(envs, (list, tuple)) else [envs]
    link = Link(url, key or os.environ.get("MUSTER_SIMULATOR_KEY", ""), patience_seconds)
    try:
        orders = link.exchange([{} for _ in envs])
        while orders is not None:
            orders = link.exchange([_carry_out(order, envs[place]) for place, order in enumerate(orders)])
    finally:
        link.close()


class Link:
    """For a program that has its own loop: `exchange` sends what its envs did, and returns their next orders."""

    def __init__(self, url: str, key: str, patience_seconds: float = 300) -> None:
        self._url, self._patience = url, patience_seconds
        self._connection = http.client.HTTPConnection(urlsplit(url if "//" in url else "//" + url).netloc, timeout=30)
        self._headers = {"Authorization": "Bearer " + key.strip(), "Content-Type": "application/json"}
        self._name, self._number = f"{socket.gethostname()[:60]}-{uuid.uuid4().hex[:8]}", 0

    def exchange(self, entries: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """None once the run has ended."""
        body, heard_at = self._body(entries), time.monotonic()
        while True:
            try:
                reply = self._post(body)
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                if time.monotonic() - heard_at > self._patience:
                    raise ConnectionError(f"No collector has answered at {self._url}: {error}") from None
                time.sleep(0.2)
                continue
            if reply["state"] != "wait":
                self._number += 1
                return reply.get("envs")
            heard_at = time.monotonic()

    def close(self) -> None:
        """Say that this simulator leaves, so that nobody waits for it."""
        self._connection.close()
        self._connection.timeout = 1
        with contextlib.suppress(OSError, http.client.HTTPException, Refused):
            self._post(self._body([]))
        self._connection.close()

    def _body(self, entries: list[dict[str, Any]]) -> bytes:
        return json.dumps({"simulator": self._name, "request": self._number, "envs": entries}, default=_plain).encode()

    def _post(self, body: bytes) -> dict[str, Any]:
        self._connection.request("POST", "/v1/step", body, self._headers)
        response = self._connection.getresponse()
        text = response.read().decode()
        if response.status == 429 or response.status >= 500:
            raise ConnectionError(text)
        if response.status != 200:
            raise Refused(f"{response.status}: {text}")
        return dict(json.loads(text))


def _carry_out(order: dict[str, Any], env: Any) -> dict[str, Any]:
    if "reset" in order:
        observation, info = _reset(env, order["reset"])
        return {"observation": observation, "info": _info(env, info)}
    if "action" not in order:
        return {}
    observation, reward, *ends, info = env.step(_action(order["action"], getattr(env, "action_space", None)))
    if len(ends) == 1:  # the old API
        is_limit = bool(ends[0] and info.get("TimeLimit.truncated"))
        ends = [ends[0] and not is_limit, is_limit]
    flags = {"terminated": bool(ends[0]), "truncated": bool(ends[1])}
    return dict(flags, observation=observation, reward=float(reward), info=_info(env, info))


def _reset(env: Any, order: dict[str, Any]) -> tuple[Any, Any]:
    innermost = getattr(env, "unwrapped", env)
    for name, value in order["controls"].items():
        owner = env
        while name not in dir(owner) and owner is not innermost:
            owner = owner.env
        getattr(owner, name)  # a misspelt control is an error
        setattr(owner, name, value)
    if "seed" in inspect.signature(innermost.reset).parameters:
        result = env.reset(seed=order["seed"])
    else:
        getattr(env, "seed", int)(order["seed"])
        result = env.reset()
    return result if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict) else (result, {})


def _action(action: Any, space: Any) -> Any:
    """In the space's own form. An env whose space has a dtype has imported NumPy."""
    parts = getattr(space, "spaces", None)
    if isinstance(action, dict) and parts:
        return {name: _action(part, parts[name]) for name, part in action.items()}
    if isinstance(action, list) and parts:
        return tuple(map(_action, action, parts))
    has_dtype = isinstance(action, list) and hasattr(space, "dtype")
    return sys.modules["numpy"].array(action, space.dtype) if has_dtype else action


def _info(env: Any, info: Any) -> dict[str, Any]:
    """Its numbers and its mask. The rest may be anything, and is of no use to a collector."""
    masks = getattr(getattr(env, "unwrapped", env), "action_masks", None)
    mask = masks() if callable(masks) else (info or {}).get("action_mask")
    return _numbers(info or {}) if mask is None else dict(_numbers(info or {}), action_mask=list(map(_plain, mask)))


def _numbers(info: dict[Any, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in info.items():
        if isinstance(value, dict):
            found[str(name)] = _numbers(value)
        elif hasattr(value, "__float__") and getattr(value, "size", 1) == 1 and not isinstance(value, str):
            found[str(name)] = float(value.item() if hasattr(value, "item") else value)
    return found


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers. An image goes as its bytes."""
    if getattr(value, "ndim", 0) > 1 and value.dtype.name == "uint8":
        return base64.b64encode(value.tobytes()).decode()
    return value.tolist() if hasattr(value, "tolist") else float(value)
