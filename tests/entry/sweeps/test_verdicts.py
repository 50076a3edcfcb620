"""What counts for or against a trial's settings. The trials are real runs, but serial ones."""

import errno
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from muster.coordinator.coordinator import Coordinator
from muster.core.data.folder import read_json
from muster.entry import MusterError, derive, sweep
from muster.entry.launch.local import start_run
from muster.entry.sweeps import report, search
from muster.entry.terminal.display import Display
from tests.support.projects import flip_pay, forget_modules, own_imports, write_files  # noqa: F401

CONFIG = """
import gymnasium
from pathlib import Path

CODE_SCALE = 1
assert Path(__file__).with_name("beside.txt").exists()

class Pays(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay, scale):
        self.pay = pay * scale * CODE_SCALE

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay, True, False, {}

config = dict(
    env=dict(factory=Pays, kwargs=dict(pay=1, scale=1) | eval(Path("beside.txt").read_text())),
    policy=dict(type="ppo", collect=dict(steps=8), learn=dict(epochs=1), eval=dict(episodes=1, every_steps=8)),
    system=dict(collectors=1, envs_per_collector=1),
    stop=dict(env_steps=16),
    sweep=dict(final_seeds=0, space={"env.kwargs.pay": [2, 9]}),
)
"""


@pytest.fixture(autouse=True)
def on_start(monkeypatch):
    """Functions to call with each run as it starts."""
    hooks = []

    def launch(request):
        run = start_run(request, Display(quiet=True), serial=True)
        for hook in hooks:
            hook(run)
        return run

    Path("pays.py").write_text(CONFIG)
    Path("beside.txt").write_text("{}")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(search, "launcher", lambda *_: nullcontext(launch))
    monkeypatch.setattr(report, "find_spec", lambda _: None)  # the picture is slow to draw
    return hooks


def states(folder="sweep"):
    return [trial["state"] for trial in read_json(Path(folder, "sweep.json"))["trials"]]


def test_a_trial_that_breaks_its_constraints_cannot_win():
    Path("pays.py").write_text(CONFIG.replace("True, False, {}", "True, False, dict(cost=self.pay)"))
    results = sweep(derive("pays.py", {"policy.constraints.cost": 5, "stop": dict(simulator_steps=20)}), "sweep")
    assert results["best"]["values"] == {"env.kwargs.pay": 2} and sorted(states()) == ["complete", "failed"]


def test_edits_to_the_configs_values_and_code_reach_neither_later_trials_nor_the_winner(on_start):
    def edit(_):
        Path("pays.py").write_text(CONFIG.replace("SCALE = 1", "SCALE = 10").replace("epochs=1", "epochs=2"))
        Path("beside.txt").write_text("dict(scale=100)")

    on_start.append(edit)
    assert [trial["score"] for trial in sweep("pays.py", "sweep")["trials"]] == [2, 9]

    best = derive("sweep/best.py")
    assert best["env"]["factory"](**best["env"]["kwargs"]).pay == 9 and best["policy"]["learn"]["epochs"] == 1


def test_an_edited_module_reaches_no_later_trial_until_a_resume_lists_it(on_start):
    text = CONFIG.replace("CODE_SCALE = 1", "from own_pay import PAY as CODE_SCALE")
    write_files(".", {"pays.py": text, "own_pay.py": "PAY = +1"})
    on_start.append(lambda _: (flip_pay("."), forget_modules()))
    first = sweep("pays.py", "sweep")
    assert ([trial["score"] for trial in first["trials"]], first["changes"]) == ([2, 9], [])

    (change,) = sweep("pays.py", "sweep", resume=True)["changes"]
    assert (change["key"], change["trials"]) == ("code:own_pay.py", 2)


def test_a_full_disk_stops_the_sweep_and_is_no_verdict_unless_the_user_says_so(monkeypatch):
    sync_metrics = Coordinator.sync_metrics

    def sync_unless_full(self):
        if self.folder.path.name == "trial-1":
            raise OSError(errno.ENOSPC, "No space left on device")
        sync_metrics(self)

    with monkeypatch.context() as patch:
        patch.setattr(Coordinator, "sync_metrics", sync_unless_full)
        with pytest.raises(MusterError, match=r"trial-1.*No space left"):
            sweep("pays.py", "sweep")
        sweep(derive("pays.py", {"sweep.fail_on_machine_fault": True}), "strict")
    assert (states(), states("strict")) == (["complete", "running"], ["complete", "failed"])
    assert sweep("pays.py", "sweep", resume=True)["best"]["score"] == 9
    assert not list(Path("sweep").glob(".pinned*"))


def test_a_stopped_finalist_is_continued_and_not_scored_as_it_stands(on_start):
    config = derive("pays.py", {"sweep.final_seeds": 1, "sweep.trials": 1})
    on_start.append(lambda run: run.dir.name == "seed-1" and run.stop())
    with pytest.raises(MusterError, match="seed-1 was stopped"):
        sweep(config, "sweep")
    on_start.clear()
    assert sweep(config, "sweep", resume=True)["best"]["scores"]
