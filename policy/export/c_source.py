"""Turns a stored policy into a C99 source file and its header."""

import math
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import jinja2
import onnx

from muster.core.data.archive import Array
from muster.core.data.spaces import MASK
from muster.core.system.errors import ConfigError
from muster.policy.export import c_templates
from muster.policy.export.c_graph import FUNCTION, compile_graph
from muster.policy.export.verified import verified_model
from muster.policy.runtime.about import About, Port, ports_of
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.readings import sound_ranges
from muster.policy.runtime.snapshot import Snapshot

_WHOLE = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"} | {name: f"{name}_t" for name in _WHOLE}
_FRAME_BYTES = 512
"""Stack for return addresses, arguments and saved registers."""


@dataclass(frozen=True)
class CPolicy:
    source: str
    header: str
    about: About
    """With the fields of the input and output structs."""
    footprint: str
    """A sentence on its precision and its bytes."""


@dataclass(frozen=True)
class _Field:
    """A member of a struct."""

    name: str
    type: str
    shape: list[int]
    remark: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def as_argument(self, owner: str) -> str:
        """Return a pointer to it as a constant batch of one row."""
        return f"(const {self.type} (*){''.join(f'[{size}]' for size in self.shape)})&{owner}{self.name}"


def to_c(snapshot: Snapshot, policy: ConfiguredPolicy, about: About, header: str, *, float32: bool) -> CPolicy:
    """Return the C for a header of this file name. Without `float32`, it keeps float64 if the actions need that."""
    if re.search(r'["\\]|\?\?', header) or not header.isprintable():
        raise ConfigError(f"C cannot #include {header!r}. Choose a name without quotes, backslashes or ??.")
    traceable, model = verified_model(snapshot, policy, samples=bool(about.samples), float32=float32 or None)
    ports = {port.name: port.for_one_row() for port in ports_of([*model.graph.input, *model.graph.output])}
    fields = _fields(list(ports.values()))
    inputs, states = list(traceable.part_names.values()), traceable.state_names
    after = {f"next_{name}": f"next.{fields[name].name}" for name in states}
    outputs = [name for name in traceable.output_names if name not in after]
    graph = compile_graph(model)

    noises = [_Field(f"noise{index}", _C_TYPES[each.dtype], each.shape[1:]) for index, each in enumerate(graph.noises)]
    arguments = [fields[name].as_argument("input->" if name in inputs else "memory->") for name in graph.inputs]
    arguments += [field.as_argument("") for field in noises]
    arguments += [f"(void *)&{after.get(name) or 'output->' + fields[name].name}" for name in traceable.output_names]
    ranges = []
    for part, bounds in sound_ranges(traceable.spaces.observation).items():
        field = fields[traceable.part_names[part]]
        ranges.append((field, *(_literals(bound, field) for bound in bounds)))
    choices = traceable.spaces.action.choices if MASK in inputs else []

    memory_bytes = sum(ports[name].nbytes for name in states) + (4 if about.samples else 0)
    stack_bytes = graph.stack_bytes + memory_bytes + _FRAME_BYTES
    has_float64 = _has_float64(model)
    precision = "keeps float64, as float32 would change its actions" if has_float64 else "is in float32"
    sizes = f"{graph.weight_bytes:,} bytes of constants, {memory_bytes:,} of memory and {stack_bytes:,} of stack"
    footprint = f"It {precision}, and takes about {sizes}."
    about = about.with_ports([ports[name] for name in inputs], [ports[name] for name in outputs])
    lines = ["A policy exported by Muster, in C99. Link it with -lm.", footprint, "", *about.lines()]
    prefix = _prefix(header)
    values = dict(
        p=prefix,
        P=prefix.upper(),
        comment="\n".join(["/*", *(f" * {_in_comment(line)}".rstrip() for line in lines), " */"]),
        header=header,
        inputs=[fields[name] for name in inputs],
        outputs=[fields[name] for name in outputs],
        memory=[fields[name] for name in states],
        samples=about.samples,
        stack_bytes=stack_bytes,
        has_float64=has_float64,
        graph=graph,
        function=FUNCTION,
        arguments=arguments,
        ranges=ranges,
        mask_spans=list(pairwise([0, *accumulate(choices)])),
        noises=list(zip(noises, graph.noises, strict=True)),
    )
    jinja = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    source, header_text = (jinja.from_string(text).render(values) for text in (c_templates.SOURCE, c_templates.HEADER))
    return CPolicy(source, header_text, about, footprint)


def _fields(ports: list[Port]) -> dict[str, _Field]:
    """Return a field for each port. One that had to be named differently says which port it is."""
    fields: dict[str, _Field] = {}
    for port in ports:
        if port.dtype not in _C_TYPES:
            raise ConfigError(f"C99 has no {port.dtype}, which {port.name!r} is. Export this policy as .onnx.")
        name = re.sub(r"\W", "_", port.name, flags=re.ASCII)
        while any(name == field.name for field in fields.values()):
            name += "_"
        remark = "" if name == port.name.replace(".", "_") else _in_comment(repr(port.name))
        fields[port.name] = _Field(name, _C_TYPES[port.dtype], [int(size) for size in port.shape], remark)
    return fields


def _prefix(file_name: str) -> str:
    """Return the identifier that a file's public names start with."""
    words = "_".join(re.findall("[A-Za-z0-9]+", file_name.removesuffix(".h")))
    return words if words[:1].isalpha() else f"policy_{words}".rstrip("_")


def _literals(bound: Array, field: _Field) -> list[str]:
    return [str(number) + ("f" if field.type == "float" else "") for number in bound.ravel()]


def _in_comment(text: str) -> str:
    """Escape text so that it is ASCII on one line, and cannot end a comment, start one or hold a trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", r"\\", text.encode("unicode_escape").decode())


def _has_float64(model: Any) -> bool:
    values = [*model.graph.input, *model.graph.value_info, *model.graph.output]
    return any(value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for value in values)
