"""Lets a Muster run train on envs in this process. Copy this file: it needs only Python 3.7's standard library.

from muster_client import serve
serve([gym.make("CartPole-v1") for _ in range(16)], "http://127.0.0.1:7480")
"""

from __future__ import annotations

import base64
import contextlib
import copy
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
    """The collector has refused a request, or its certificate is not trusted. Trying again would not help."""


def serve(envs: Any, url: str = "http://127.0.0.1:7480", key: str | None = None, patience_seconds: float = 300) -> None:
    """Play an env, or a list of them, until the run ends. They may speak either Gym API.

    The key is by default MUSTER_SIMULATOR_KEY. A collector that is away for `patience_seconds` is a ConnectionError.
    """
    players = [_Player(env) for env in (envs if isinstance(envs, (list, tuple)) else [envs])]
    link = Link(url, key or os.environ.get("MUSTER_SIMULATOR_KEY", ""), patience_seconds)
    try:
        orders = link.exchange([{} for _ in players])
        while orders is not None:
            orders = link.exchange([players[place].carry_out(order) for place, order in enumerate(orders)])
    finally:
        link.close()
        for player in players:
            player.set_controls({})


class Link:
    """For a program that has its own loop: `exchange` sends what its envs did, and returns their next orders."""

    def __init__(self, url: str, key: str, patience_seconds: float = 300) -> None:
        self._url, self._patience = url, patience_seconds
        parts = urlsplit(url if "://" in url else "http://" + url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"{url!r} is not a collector's URL. Write it as http://HOST:PORT, or with https://.")
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = connect(parts.netloc, timeout=30)
        self._route = parts.path.rstrip("/") + "/v1/step"
        self._headers = {"Authorization": "Bearer " + key.strip(), "Content-Type": "application/json"}
        self._name, self._number = f"{socket.gethostname()[:60]}-{uuid.uuid4().hex[:8]}", 0

    def exchange(self, entries: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """Send an entry for each env, and return an order for each, or None once the run has ended."""
        body, heard_at = self._body(entries), time.monotonic()
        while True:
            try:
                reply = self._post(body)
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                if hasattr(error, "verify_message"):  # not every embedded Python can import `ssl`
                    raise Refused(
                        f"The certificate of {self._url} is not trusted: {error.verify_message}. "
                        "Set SSL_CERT_FILE to the file of the authority that signed it."
                    ) from None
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
        self._connection.request("POST", self._route, body, self._headers)
        response = self._connection.getresponse()
        text = response.read().decode()
        if response.status == 429 or response.status >= 500:
            raise ConnectionError(text)
        if response.status != 200:
            raise Refused(f"{response.status}: {text}")
        return dict(json.loads(text))


class _Player:
    """Carries out the orders of one env."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._layers = [env]  # from the outermost wrapper inwards
        while getattr(self._layers[-1], "__dict__", {}).get("env") is not None:
            self._layers.append(self._layers[-1].env)
        self._masks = getattr(self._owner("action_masks"), "action_masks", None)
        self._own_values: dict[str, Any] = {}  # of the attributes that are under a control
        self._may_fail = False  # whether the run has an env.failure_reward

    def carry_out(self, order: dict[str, Any]) -> dict[str, Any]:
        if "reset" in order:
            self._may_fail = order["reset"].get("may_fail", False)
            self.set_controls(order["reset"]["controls"])
            observation, info = self._reset(order["reset"]["seed"])
            return {"observation": observation, "info": self._info(info, terminated=False)}
        if "action" not in order:
            return {}
        action = _action(order["action"], getattr(self._env, "action_space", None))
        try:
            observation, reward, *ends, info = self._env.step(action)
        except Exception as error:
            if not self._may_fail:
                raise
            return {"failed": f"{type(error).__name__}: {error}"[:2000]}
        if len(ends) == 1:  # the old API
            is_limit = bool(ends[0] and info.get("TimeLimit.truncated"))
            ends = [ends[0] and not is_limit, is_limit]
        flags = {"terminated": bool(ends[0]), "truncated": bool(ends[1])}
        return dict(flags, observation=observation, reward=float(reward), info=self._info(info, flags["terminated"]))

    def set_controls(self, controls: dict[str, Any]) -> None:
        """Set these attributes. One that was set before, and is not named now, gets the env's own value back."""
        for name in [name for name in self._own_values if name not in controls]:
            setattr(self._owner(name), name, self._own_values.pop(name))
        for name in controls:
            if name not in self._own_values:  # a misspelt control is an AttributeError here
                self._own_values[name] = copy.deepcopy(getattr(self._owner(name), name))
        for name, value in controls.items():
            setattr(self._owner(name), name, value)

    def _owner(self, name: str) -> Any:
        """Find the outermost wrapper that has this attribute, or else the env itself."""
        for layer in self._layers:
            if name in dir(layer):
                return layer
        return getattr(self._env, "unwrapped", self._env)

    def _reset(self, seed: int) -> tuple[Any, Any]:
        env, innermost = self._env, getattr(self._env, "unwrapped", self._env)
        if "seed" not in inspect.signature(innermost.reset).parameters and callable(getattr(env, "seed", None)):
            env.seed(seed)  # the old API
        result = env.reset(seed=seed) if _takes_seed(env) and _takes_seed(innermost) else env.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return result if has_info else (result, {})

    def _info(self, info: Any, terminated: bool) -> dict[str, Any]:
        """Keep an info's numbers and its mask. The rest may be anything, and is of no use to a collector."""
        kept, mask = _numbers(info or {}), (info or {}).get("action_mask")
        if callable(self._masks) and not terminated:  # an episode that is over may have no mask
            mask = self._masks()
        if mask is not None:
            kept["action_mask"] = list(map(_plain, mask))
        return kept


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters
    return "seed" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _action(action: Any, space: Any) -> Any:
    """Turn an action from JSON into the space's own form. An env whose space has a dtype has imported NumPy."""
    parts = getattr(space, "spaces", None)
    if isinstance(action, dict) and parts:
        return {name: _action(part, parts[name]) for name, part in action.items()}
    if isinstance(action, list) and parts:
        return tuple(map(_action, action, parts))
    has_dtype = isinstance(action, list) and hasattr(space, "dtype")
    return sys.modules["numpy"].array(action, space.dtype) if has_dtype else action


def _numbers(info: dict[Any, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in info.items():
        if isinstance(value, dict):
            found[str(name)] = _numbers(value)
        elif hasattr(value, "__float__") and getattr(value, "size", 1) == 1 and not isinstance(value, str):
            found[str(name)] = float(value.item() if hasattr(value, "item") else value)
    return found


def _plain(value: Any) -> Any:
    """Turn a NumPy array or number into JSON. An image becomes its bytes, in base64."""
    if getattr(value, "ndim", 0) > 1 and value.dtype.name == "uint8":
        return base64.b64encode(value.tobytes()).decode()
    return value.tolist() if hasattr(value, "tolist") else float(value)
