"""Commands that work on a trained policy."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from muster.entry.commands.options import (
    AsJson,
    Code,
    code_of,
)

app = Typer()


@app.command("eval")
def evaluate(
    policy: Annotated[Path, Argument(metavar="POLICY_OR_DIR", help="A snapshot, or a run folder for its best.")],
    config: Code = None,
    episodes: Annotated[int, Option(min=1, max=1_000_000)] = 10,
    seed: Annotated[int, Option(min=0, max=2**30, help="The first episode's seed. The others count up.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Score a policy."""
    from muster.entry.evaluate import evaluate

    logging.basicConfig(format="%(message)s")
    logging.getLogger("muster").setLevel(logging.INFO)
    result = evaluate(policy.expanduser(), code_of(config), episodes, seed)
    words = f"Mean return {result['mean_return']:.2f} (deviation {result['std_return']:.2f}) over {episodes} episodes."
    print(json.dumps(result) if as_json else words)
