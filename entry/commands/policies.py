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
from muster.entry.terminal.output import new_dataset, new_file, new_picture

app = Typer()

Policy = Annotated[Path, Argument(metavar="POLICY_OR_DIR", help="A snapshot, or a run folder for its best.")]
Sample = Annotated[
    bool | None, Option(help="Sample actions, or take the likeliest. By default as the run's evaluations did.")
]


@app.command("eval")
def evaluate(
    policy: Policy,
    config: Code = None,
    episodes: Annotated[
        int | None, Option(min=1, max=1_000_000, help="By default 10, or 100 against each opponent.")
    ] = None,
    against: Annotated[
        str | None,
        Option(metavar="OPPONENT", help="Play a match from both seats: a snapshot, a run, random or module:function."),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**30, help="The first episode's seed. The others count up.")] = 0,
    sample: Sample = None,
    as_json: AsJson = False,
    video: Annotated[Path | None, Option(metavar="FILE", help="Film the first episode, as a .gif or .mp4.")] = None,
    record: Annotated[Path | None, Option(metavar="DIR", help="Write the episodes as a new Minari dataset.")] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the first episode's signals, as a .png, .svg or .pdf.")
    ] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="env.KEY=VALUE", help="Scores it on a changed env. Repeatable.")
    ] = None,
) -> None:
    """Score a policy."""
    if video is not None:
        require_extra("video", "av")
    film = nullcontext() if video is None else new_file(video.expanduser(), (".gif", ".mp4"))
    with film as draft, new_dataset(record) as dataset, new_picture(trace) as picture:
        from muster.core.config.source import parse_change
        from muster.entry.terminal.display import printable
        from muster.entry.tools.evaluate import evaluate

        logging.basicConfig(format="%(message)s")
        logging.getLogger("muster").setLevel(logging.INFO)
        changed = dict(map(parse_change, changes or [])) | ({} if sample is None else {"policy.eval.sample": sample})
        result = evaluate(
            policy.expanduser(), code_of(config), episodes, seed, draft, changed, against, dataset, picture
        )
    episodes = len(result["returns"])
    words = f"Mean return {result['mean_return']:.2f} (deviation {result['std_return']:.2f}) over {episodes} episodes."
    if "wins" in result:
        words += "\n{wins} wins, {draws} draws and {losses} losses, from both seats.".format(**result)
    shown = [name for name in result if name.startswith("eval_") and name.removeprefix("eval_") not in result]
    words += "".join(f"\n{name}: {result[name]:.4g}" for name in shown)
    if episodes > 1:
        worst = ", ".join(f"{each} ({result['returns'][each - seed]:.4g})" for each in result["worst_seeds"])
        words += (
            f"\nWorst seeds: {worst}. To see one, give --seed {result['worst_seeds'][0]} --episodes 1 --trace FILE."
        )
    if trace is not None:
        words += f"\nWrote {trace}, which shows the episode with seed {seed}."
    if video is not None:
        words += f"\nWrote {video}, which shows the episode with seed {seed}."
    if record is not None:
        words += f"\nWrote {record}, a Minari dataset of {sum(result['lengths']):,} steps."
    print(json.dumps(result) if as_json else words, flush=True)
    for warning in result["warnings"]:
        print(f"Warning: {printable(warning)}", file=sys.stderr)


@app.command()
def export(
    policy: Policy,
    output: Annotated[Path, Option(metavar="FILE", help="The .onnx file to write, or a .c file, which gets a .h too.")],
    config: Code = None,
    group: Annotated[str | None, Option(metavar="NAME", help="With several agents: whose weights.")] = None,
    sample: Sample = None,
    float32: Annotated[bool, Option("--float32", help="Use no float64. Refused if that changes the actions.")] = False,
) -> None:
    """Write a policy as one ONNX file, or as C source."""
    from muster.entry.tools.export import export

    print(export(policy.expanduser(), code_of(config), output.expanduser(), group, sample, float32), flush=True)


@app.command()
def info(
    policy: Annotated[
        Path, Argument(metavar="POLICY_OR_DIR", help="A snapshot, an ONNX file, or a run folder for its best.")
    ],
    as_json: AsJson = False,
) -> None:
    """Say what a policy is: its inputs and outputs, algorithm, steps, score and provenance."""
    from muster.entry.tools.info import info

    about = info(policy.expanduser())
    print(about.model_dump_json(ensure_ascii=True) if as_json else "\n".join(about.lines()), flush=True)
