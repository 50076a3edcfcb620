"""Keeps W&B and MLflow on this machine, and reads back what they have stored."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NOWHERE = "http://127.0.0.1:9"


def environment(folder):
    return {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
        **dict.fromkeys(("WANDB_BASE_URL", "WANDB__STATS_COREWEAVE_METADATA_BASE_URL"), NOWHERE),
        **dict.fromkeys(("WANDB__DISABLE_STATS", "WANDB__DISABLE_META", "WANDB__DISABLE_MACHINE_INFO"), "true"),
        **dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(folder / "wandb-home")),
    }


def offline_records(folder):
    """Yields the records of the offline W&B runs in a run folder. Their files are LevelDB logs."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, pieces = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # a whole record, or its last piece
                yield Record.FromString(pieces)
                pieces = b""
            if -at % 2**15 < 7:
                at += -at % 2**15


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class WandbServer(ThreadingHTTPServer):
    """As much of W&B's server as its client needs to start, fill and resume one run."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.config, self.history = f"http://127.0.0.1:{self.server_port}", None, []
        self.is_full = False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, request):
        if rows := request.get("files", {}).get("wandb-history.jsonl"):
            self.history[rows["offset"] :] = rows["content"]
        if "query" not in request:
            return {}
        given, project = request.get("variables") or {}, dict(id="p", name="p", entity=dict(id="e", name="e"))
        run = dict(id="r", name=given.get("name"), displayName="r", project=project, historyLineCount=len(self.history))
        if re.search(r"\bupsertBucket\b", request["query"]):
            self.config = given.get("config") or self.config or "{}"
            return dict(data=dict(upsertBucket=dict(bucket=run)))
        run |= dict(config=self.config, historyTail=json.dumps(self.history[-1:]), wandbConfig='{"t": {}}')
        run |= dict(summaryMetrics="{}", eventsTail="[]", logLineCount=0, eventsLineCount=0)
        others = dict(viewer=dict(id="e", entity="e"), createRunFiles=dict(files=[]))
        return dict(data=dict(model=project | dict(bucket=self.config and run), **others))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.is_full and self.path.endswith("file_stream"):
            return self.send_error(403)
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        answer = json.dumps(self.server.answer(json.loads(body))).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass
