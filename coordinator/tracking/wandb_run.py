"""A run in Weights & Biases.

W&B drops a row that is behind its step, as evaluations are in env steps. So its step is the row's line in
`metrics.jsonl`, which also tells a resume where to go on, and the charts get the env steps as their axis.
"""

import io
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import wandb

from muster.coordinator.tracking.contract import Assignment, Json, Point
from muster.core.data.folder import RunFolder, read_json, write_json
from muster.core.system.errors import DamagedFile, MusterError


class WandbRun:
    def __init__(self, assignment: Assignment) -> None:
        self._axis, self._record = assignment.axis, assignment.folder / "wandb.json"
        os.environ.pop("WANDB_SERVICE", None)  # that of a program which has a W&B run of its own
        defaults = {"WANDB_DIR": str(assignment.folder), "WANDB_NAME": assignment.name, "WANDB_CONSOLE": "off"}
        if group := assignment.name.rpartition("/")[0]:
            defaults["WANDB_RUN_GROUP"] = group
        os.environ.update(defaults | dict(os.environ), WANDB_SILENT="false", WANDB_SHOW_WARNINGS="true")
        sys.stderr = self._printed = io.StringIO()
        given = {key: value for key, value in assignment.keywords.items() if value is not None}
        keywords: Json = {"id": assignment.run} | given | {"resume": "allow"}
        self._run = run = wandb.init(**keywords)
        if run.config.get("muster_run", assignment.run) != assignment.run:  # type: ignore[no-untyped-call]
            raise MusterError(f"{run.id} is another run's. Leave out tracking.wandb.id, and each run gets its own.")
        if run.resumed and RunFolder(assignment.folder).progress():
            run.log({}, step=0, commit=False)  # until something is logged, its step reads 0
        self.lines = self._end = 0 if run.disabled else self._continue_offline() if run.offline else run.step
        self.address = "nowhere, as it is disabled" if run.disabled else run.url or str(Path(run.dir).parent)
        run.config.update(assignment.config | {"muster_run": assignment.run}, allow_val_change=True)  # type: ignore[no-untyped-call]
        run.define_metric("*", step_metric=self._axis)

    def log(self, points: list[Point]) -> None:
        for point in points:
            self._run.log(point.values | {self._axis: point.step}, step=point.line, commit=True)
            self._end = point.line + 1
        self._check_uploads()

    def finish(self, summary: Json) -> None:
        is_kept = not self._run.disabled
        self._run.summary.update(summary)
        self._run.finish(exit_code=int(summary["stop_reason"] == "failed"))
        self._check_uploads()
        if is_kept:
            write_json(self._record, {"lines": self._end})

    def _check_uploads(self) -> None:
        """Raise if W&B has stopped uploading. It only prints that, and goes on taking rows."""
        if "Fatal error while uploading" in self._printed.getvalue():
            raise MusterError("The server has refused an upload. W&B's logs, in its folder for this run, say why.")

    def _continue_offline(self) -> int:
        """Return the lines that earlier starts have stored. Offline, W&B gives each start a folder of its own.

        The folder of a start that was killed ends at an unknown row, so this start takes its place.
        """
        record, folder = {}, Path(self._run.dir).parent
        with suppress(DamagedFile):
            record = read_json(self._record)
        for earlier in folder.parent.glob("offline-run-*"):
            if earlier.name == record.get("unfinished") != folder.name:
                shutil.rmtree(earlier)
        lines = int(record.get("lines", 0))
        write_json(self._record, {"lines": lines, "unfinished": folder.name})
        return lines
