"""Films an env's episode, frame by frame, in the process that steps it. It does not import torch."""

import inspect
import math
import os
from contextlib import suppress
from fractions import Fraction
from functools import partial, wraps
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from muster.core.data.archive import Array
from muster.core.system.errors import ConfigError
from muster.worker.env_factory import has_several_agents, longest_episode, time_limit_of

_DEFAULT_RATE = 30
_FASTEST_GIF_RATE = 50
"""Viewers play a faster GIF slowly."""

_ADVICE = "Its render() must return a uint8 array of [height, width, 3] when its render_mode is 'rgb_array'."
_OPENGL_ADVICE = "For MuJoCo without a display, install OSMesa (libosmesa6 on Debian) and set MUJOCO_GL=osmesa."


class Camera:
    """Stands in for an env of either Gym API. Each episode replaces the last, so a restarted one starts afresh."""

    def __init__(self, env: Any, path: Path, limit: int | None) -> None:
        """Wrap an env. `limit` is the length at which the caller cuts episodes, if not the default."""
        self._env, self._path, self._limit = env, path, limit or longest_episode(time_limit_of(env))
        self._innermost = getattr(env, "unwrapped", env)
        self.reset = wraps(env.reset)(partial(self._reset))  # the caller reads its signature
        self._film: _Film | None = None
        if not hasattr(env, "render"):
            raise ConfigError(f"--video: the env cannot render: it has no render method. {_ADVICE}")
        metadata = getattr(env, "metadata", {})
        self._rate = metadata.get("render_fps") or metadata.get("video.frames_per_second") or _DEFAULT_RATE
        os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
        with suppress(AttributeError):  # for a factory that takes no render_mode: most envs read it only to render
            self._innermost.render_mode = "rgb_array"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def _reset(self, **options: Any) -> Any:
        result = self._env.reset(**options)
        self._first_frame, self._steps = self._frame(), 0
        return result

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if action is None:  # an agent that has ended steps with None
            return result
        if self._film is None:
            self._film = _Film(self._path, self._first_frame, self._rate)
        self._film.add(self._frame())
        self._steps += 1
        if self._is_over(result) or self._steps == self._limit:
            self._film.finish()
            self._film = None
        return result

    def _is_over(self, result: Any) -> bool:
        env = self._env
        if not has_several_agents(env):
            return any(result[2:-1])
        ends = (env.terminations, env.truncations) if result is None else result[2:4]
        return all(any(end.get(agent) for end in ends) for agent in env.agents)

    def _frame(self) -> Array:
        is_old_gym = "mode" in inspect.signature(getattr(self._innermost, "render", self._env.render)).parameters
        try:
            frame = self._env.render(mode="rgb_array") if is_old_gym else self._env.render()
        except NotImplementedError:
            raise ConfigError(f"--video: the env cannot render. {_ADVICE}") from None
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            raise ConfigError(f"--video: the env cannot render: {error}") from None
        except Exception as error:
            if "OpenGL" not in str(error):
                raise
            raise ConfigError(f"--video: the env cannot render: {error}\n{_OPENGL_ADVICE}") from None
        array = np.asarray(frame)
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
            found = f"{array.dtype} {list(array.shape)}" if array.ndim else f"{frame!r:.40}"
            raise ConfigError(f"--video: the env cannot render: it gave {found}. {_ADVICE}")
        return np.broadcast_to(np.atleast_3d(array)[..., :3], (*array.shape[:2], 3)).copy()


class _Film:
    """Encodes each frame as it comes, so memory does not grow with the episode."""

    def __init__(self, path: Path, first: Array, rate: float) -> None:
        import av

        self._to_frame = av.VideoFrame.from_ndarray
        is_gif = path.suffix.lower() == ".gif"
        self._stride, self._count = math.ceil(rate / _FASTEST_GIF_RATE) if is_gif else 1, 0
        exact_rate = Fraction(rate / self._stride).limit_denominator(1000)
        self._container = av.open(str(path), "w", format="gif" if is_gif else "mp4")
        self._stream: Any = self._container.add_stream("gif" if is_gif else "h264", rate=exact_rate)
        self._height, self._width = first.shape[:2]

        self._filters = av.filter.Graph()
        add = self._filters.add
        source = add("buffer", f"video_size={self._width}x{self._height}:pix_fmt=rgb24:time_base={1 / exact_rate}")
        if is_gif:
            self._stream.pix_fmt, self._stream.width, self._stream.height = "pal8", self._width, self._height
            split, paint = add("split"), add("paletteuse", "new=1:dither=none")
            palette = add("palettegen", "stats_mode=single")  # one palette for all would hold every frame back
            split.link_to(palette, 1)
            palette.link_to(paint, 0, 1)
            chain = [source, split, paint]
        else:
            width, height = self._width + self._width % 2, self._height + self._height % 2  # H.264 needs even sides
            self._stream.pix_fmt, self._stream.width, self._stream.height = "yuv420p", width, height
            self._stream.options = {"preset": "veryfast"}
            chain = [source, add("pad", f"{width}:{height}")]
        for before, after in pairwise([*chain, add("buffersink")]):
            before.link_to(after)
        self._filters.configure()
        self.add(first)

    def add(self, picture: Array) -> None:
        number, is_skipped = divmod(self._count, self._stride)
        self._count += 1
        if not is_skipped:
            frame = self._to_frame(picture, "rgb24").reformat(self._width, self._height)
            frame.pts = number
            self._filter(frame)

    def finish(self) -> None:
        self._filter(None)
        self._container.mux(self._stream.encode(None))
        self._container.close()

    def _filter(self, frame: Any) -> None:
        self._filters.push(frame)
        with suppress(BlockingIOError, EOFError):  # it wants the next frame, or has had the last
            while True:
                self._container.mux(self._stream.encode(self._filters.pull()))
