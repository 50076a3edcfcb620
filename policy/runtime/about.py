"""What a stored or an exported policy is: the facts that `muster info`, ONNX metadata and a C comment all give."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field

from muster.core.data.folder import RunFolder, read_json
from muster.core.data.spaces import MASK, PLAIN, Space, Spaces, path_of
from muster.core.system.errors import DamagedFile
from muster.policy.observations.pipeline import for_actor
from muster.policy.runtime.snapshot import Snapshot

_FORMAT_VERSION = 1
_PREFIX = "muster."
_TEXT_KEYS = ("name", "algorithm", "env", "group")
"""The metadata that is plain text. The rest is JSON."""
_MOST_BOUNDS_SHOWN = 8

Fact = TypeVar("Fact")


class Port(BaseModel):
    """An input or an output."""

    name: str
    dtype: str
    shape: list[int | str]

    def for_one_row(self) -> "Port":
        return self.model_copy(update={"shape": self.shape[1:]})

    @property
    def nbytes(self) -> int:
        return math.prod(map(int, self.shape)) * np.dtype(self.dtype).itemsize


class Score(BaseModel):
    """The run's final evaluation, on fresh seeds."""

    mean_return: float | None
    episodes: int
    metric: str
    """`policy.eval.score`, whose value is `value`."""
    value: float | None
    meets_constraints: bool | None = None
    """Whether the mean costs kept to `policy.constraints`. None without those."""


class About(BaseModel):
    """A field is None where the file does not say, as those of earlier releases do not."""

    name: str
    algorithm: str | None = None
    env: str | None = None
    group: str | None = None
    """The group that an export holds, of a policy with several agents."""
    version: int
    env_steps: int
    samples: bool | None = None
    """Whether actions are sampled."""
    score: Score | None = None
    provenance: dict[str, Any] | None = None
    spaces: Spaces
    """Without the parts that only critics see."""
    inputs: list[Port] = Field(default_factory=list)
    outputs: list[Port] = Field(default_factory=list)

    @classmethod
    def of(cls, snapshot: Snapshot, path: Path) -> "About":
        """Describe the snapshot that was read from `path`, with what its run's folder adds. None of its code runs."""
        folder = _run_folder(path, snapshot)
        score = _read_if_whole(folder.summary, _fresh_score, snapshot) if folder else None
        origin = _read_if_whole(folder.provenance, _origin, snapshot) if folder else None
        policy, env = snapshot.config.get("policy", {}), snapshot.config.get("env", {})
        model = policy.get("model")
        about = cls(
            name=snapshot.config.get("name", ""),
            algorithm=_name_of(policy.get("type")),
            env=_name_of(env.get("id") or env.get("factory")),
            version=snapshot.version,
            env_steps=snapshot.env_steps,
            samples=policy.get("eval", {}).get("sample", False),
            score=score,
            provenance=(snapshot.provenance | (origin or {})) if snapshot.provenance else None,
            spaces=for_actor(snapshot.spaces, model.get("critic_only", []) if isinstance(model, dict) else []),
        )
        inputs, outputs = (
            [Port(name=name, dtype=space.dtype, shape=list(space.shape)) for name, space in side.items()]
            for side in _sides(about.spaces)
        )
        return about.with_ports(inputs, outputs)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "About":
        own = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
        known = own.keys() & cls.model_fields.keys()
        return cls.model_validate({key: own[key] if key in _TEXT_KEYS else json.loads(own[key]) for key in known})

    def to_metadata(self) -> dict[str, str]:
        """Return an ONNX model's metadata. It leaves out the inputs and outputs, which the graph lists."""
        fields = {"format": _FORMAT_VERSION} | json.loads(self.model_dump_json(exclude={"inputs", "outputs"}))
        given = {key: value for key, value in fields.items() if value is not None}
        return {_PREFIX + key: value if key in _TEXT_KEYS else json.dumps(value) for key, value in given.items()}

    def with_ports(self, inputs: list[Port], outputs: list[Port]) -> "About":
        return self.model_copy(update={"inputs": inputs, "outputs": outputs})

    def lines(self) -> list[str]:
        """Return all facts as lines of printable text."""
        facts = {
            "Name": self.name,
            "Algorithm": self.algorithm,
            "Env": self.env,
            "Group": self.group,
            "Steps": f"{self.env_steps:,} env steps, at version {self.version}",
            "Score": "none on fresh seeds" if self.score is None else _score_text(self.score),
            "Actions": {True: "sampled", False: "the likeliest", None: None}[self.samples],
        }
        lines = [_printable(f"{label + ':':<11}{fact}") for label, fact in facts.items() if fact]
        lines += ["Inputs and outputs:", *self.port_lines()]
        if self.provenance is None:
            return [*lines, "Provenance: not recorded"]
        return [*lines, "Provenance:", *map(_printable, _outline(self.provenance))]

    def port_lines(self) -> list[str]:
        lines = []
        for side, ports, spaces in zip(("in", "out"), (self.inputs, self.outputs), _sides(self.spaces), strict=True):
            for port in ports:
                bounds = _bounds_text(spaces[port.name]) if port.name in spaces else ""
                lines.append(f"  {side:<4}{port.name}: {port.dtype} [{', '.join(map(str, port.shape))}]{bounds}")
        return list(map(_printable, lines))


def input_names(spaces: Spaces) -> dict[str, str]:
    """Return the input for each part. The prefix keeps a part that is called "state" or "action" apart from ours."""
    return {name: MASK if name == MASK else path_of((PLAIN, *spaces.routes[name])) for name in spaces.stored}


def action_parts(spaces: Spaces) -> dict[str, Space]:
    """Return each part of the action, by the name of its output."""
    return {path_of(("action", *route)): part for route, part in spaces.action.parts or [((), spaces.action)]}


def ports_of(values: Iterable[Any]) -> list[Port]:
    """Describe an ONNX graph's inputs or outputs."""
    from onnx.helper import tensor_dtype_to_np_dtype  # an extra

    ports = []
    for value in values:
        tensor = value.type.tensor_type
        shape = [size.dim_param or size.dim_value for size in tensor.shape.dim]
        ports.append(Port(name=value.name, dtype=tensor_dtype_to_np_dtype(tensor.elem_type).name, shape=shape))
    return ports


def _sides(spaces: Spaces) -> tuple[dict[str, Space], dict[str, Space]]:
    """Return the spaces of the inputs and of the outputs, by name. With several agents, a name starts with `GROUP/`."""
    inputs, outputs = dict[str, Space](), dict[str, Space]()
    for group, members in spaces.by_group.items():
        prefix, own = f"{group}/" if group else "", members.spaces
        inputs |= {prefix + name: own.stored[part] for part, name in input_names(own).items()}
        outputs |= {prefix + name: part for name, part in action_parts(own).items()}
    return inputs, outputs


def _run_folder(path: Path, snapshot: Snapshot) -> RunFolder | None:
    """Return the run's folder, unless the snapshot at `path` has been renamed or copied away."""
    for folder in map(RunFolder, (path.parent, path.parent.parent)):
        if path in (folder.best, folder.final, folder.policy_at(snapshot.env_steps)):
            return folder
    return RunFolder(path) if path.is_dir() else None


def _origin(provenance: dict[str, Any], snapshot: Snapshot) -> dict[str, Any]:
    """Return the git state and the command of the start that made the snapshot. A later resume may have others."""
    starts = provenance.get("starts") or []
    same_code = [each for each in starts if (each["code"] or {}).get("sha256") == snapshot.provenance.get("code")]
    if not same_code:
        return {}
    earlier = [each for each in same_code if each["env_steps"] < snapshot.env_steps]
    start = earlier[-1] if earlier else same_code[0]
    return {"git": start["git"], "command": start["command"]}


def _read_if_whole(path: Path, pick: Callable[[dict[str, Any], Snapshot], Fact], snapshot: Snapshot) -> Fact | None:
    """Pick a fact from a run's JSON file. A damaged one must not keep the policy from being described or exported."""
    try:
        return pick(read_json(path), snapshot)
    except DamagedFile as error:
        problem = str(error)
    except (AttributeError, LookupError, TypeError, ValueError):
        problem = f"{path} is damaged: a field is missing, or of the wrong type."
    logging.getLogger(__name__).warning("%s What it says of the policy is left out.", problem)
    return None


def _fresh_score(summary: dict[str, Any], snapshot: Snapshot) -> Score | None:
    """Return a run's final evaluation, if that played this version."""
    final = summary.get("final_eval")
    if not final or final["version"] != snapshot.version:
        return None
    return Score(
        mean_return=summary["final_eval_return"],
        episodes=len(final["seeds"]),
        metric=summary["eval_score"],
        value=summary["final_eval_score"],
        meets_constraints=summary.get("meets_constraints"),
    )


def _name_of(setting: Any) -> str | None:
    """Return a stored setting that is a name, or the placeholder of the user's code, as text."""
    if isinstance(setting, dict):
        return f"{setting.get('$code')} (your own code)"
    return None if setting is None else str(setting)


def _score_text(score: Score) -> str:
    numbers = {"mean return": score.mean_return} | (
        {} if score.metric == "eval_return" else {score.metric: score.value}
    )
    shown = " and ".join(f"{name} {number:.6g}" for name, number in numbers.items() if number is not None)
    breach = ", where it broke a limit of policy.constraints" if score.meets_constraints is False else ""
    return f"{shown} over {score.episodes:,} episodes on fresh seeds{breach}"


def _bounds_text(space: Space) -> str:
    if space.kind == "binary" or not np.isfinite(space.bounds).any():
        return ""
    if max(len(space.low), len(space.high)) > _MOST_BOUNDS_SHOWN:
        return ", with bounds for each entry"
    texts = []
    for given, bound in zip((space.low, space.high), space.bounds, strict=True):
        digits = 7 if space.dtype == "float32" else 15
        numbers = ", ".join(f"{number:.{digits}g}" for number in bound.ravel()[: len(given)])
        texts.append(numbers if len(given) == 1 else f"({numbers})")
    return f", from {texts[0]} to {texts[1]}"


def _outline(tree: Mapping[str, Any], indent: str = "  ") -> Iterator[str]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield f"{indent}{key}:"
            yield from _outline(value, indent + "  ")
        elif value is not None:
            yield f"{indent}{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def _printable(text: str) -> str:
    """Escape control characters, so that users' text can neither steer a terminal nor forge a line."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
