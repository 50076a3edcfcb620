"""Commands that work on a trained policy."""

import json
import logging
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from muster.core.system.extras import require_extra
from muster.entry.commands.options import AsJson, Code, code_of
from muster.entry.terminal.output import new_file

app = Typer()

Policy = Annotated[Path, Argument(metavar="POLICY_OR_DIR", help="A snapshot, or a run folder for its best.")]


@app.command("eval")
def evaluate(
    policy: Policy,
    config: Code = None,
    episodes: Annotated[int, Option(min=1, max=1_000_000)] = 10,
    seed: Annotated[int, Option(min=0, max=2**30, help="The first episode's seed. The others count up.")] = 0,
    as_json: AsJson = False,
    video: Annotated[Path | None, Option(metavar="FILE", help="Film the first episode, as a .gif or .mp4.")] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="env.KEY=VALUE", help="Scores it on a changed env. Repeatable.")
    ] = None,
) -> None:
    """Score a policy."""
    if video is not None:
        require_extra("video", "av")
    with nullcontext() if video is None else new_file(video.expanduser(), (".gif", ".mp4")) as draft:
        from muster.core.config.source import parse_change
        from muster.entry.terminal.display import printable
        from muster.entry.tools.evaluate import evaluate

        logging.basicConfig(format="%(message)s")
        logging.getLogger("muster").setLevel(logging.INFO)
        changed = dict(map(parse_change, changes or []))
        result = evaluate(policy.expanduser(), code_of(config), episodes, seed, draft, changed)
    words = f"Mean return {result['mean_return']:.2f} (deviation {result['std_return']:.2f}) over {episodes} episodes."
    words += "".join(f"\n{name}: {mean:.4g}" for name, mean in result.items() if name.startswith("eval_"))
    if video is not None:
        words += f"\nWrote {video}, which shows the episode with seed {seed}."
    print(json.dumps(result) if as_json else words, flush=True)
    for warning in result["warnings"]:
        print(f"Warning: {printable(warning)}", file=sys.stderr)


@app.command()
def export(
    policy: Policy,
    output: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    config: Code = None,
) -> None:
    """Write a policy as one ONNX file."""
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    with new_file(output.expanduser(), (".onnx",)) as draft:
        from muster.policy.export.onnx_model import describe, to_onnx
        from muster.policy.runtime.agent import read_policy

        model = to_onnx(*read_policy(policy.expanduser(), code_of(config)))
        draft.write_bytes(model)
    print(f"Wrote {output}.\n{describe(model)}")
