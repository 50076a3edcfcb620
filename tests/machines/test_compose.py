"""`docker compose up` on a real engine, in a copy of the checkout. `make test-docker` runs these."""

import json
import os
import secrets
import shutil
import subprocess

import gymnasium
import pytest

from clients.muster_client import serve
from muster.entry.tools.new import create_project
from tests.support.runs import ROOT, summary, wait_until

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1800)]

PATIENCE_SECONDS = 400

HELD_BACK = """
import runpy, time
from pathlib import Path
import gymnasium

HERE = Path(__file__).parent

class HeldBack(gymnasium.Wrapper):
    def step(self, action):
        if (HERE / "hold").exists():
            time.sleep(0.05)
        return super().step(action)

config = runpy.run_path(str(HERE / "cartpole_ppo.py"))["config"]
config["env"] = dict(factory=lambda: HeldBack(gymnasium.make("CartPole-v1")))
"""


def docker(*arguments, **options):
    done = subprocess.run(["docker", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Project:
    def __init__(self, path):
        self.path, self.configs, self.log = path, path / "configs", path.parent / "up.log"
        self.name = f"muster-test-{secrets.token_hex(4)}"
        self.env = {name: value for name, value in os.environ.items() if name not in ("MUSTER_CONFIG", "MUSTER_TOKEN")}
        self.env |= {"COMPOSE_PROJECT_NAME": self.name, "MUSTER_PORT": "0"}
        self.attached = None

    def compose(self, *arguments):
        return docker("compose", *arguments, cwd=self.path, env=self.env)

    def up(self, *arguments):
        with self.log.open("wb") as log:
            command = ["docker", "compose", "up", *arguments]
            self.attached = subprocess.Popen(command, cwd=self.path, env=self.env, stdout=log, stderr=log)
        return self

    def finish(self, seconds=PATIENCE_SECONDS):
        """The exit status of `up`."""
        try:
            return self.attached.wait(seconds)
        except subprocess.TimeoutExpired:
            pytest.fail(f"`up` is still running:\n{self.output}")

    def wait_until(self, condition):
        def look():
            assert self.attached.poll() is None, self.output
            return condition()

        return wait_until(look, PATIENCE_SECONDS, what=f"{condition}; see {self.log}")

    def wait_for_status(self, condition):
        def look():
            status = json.loads(
                self.compose("exec", "-T", "coordinator", "muster", "status", "localhost:7470", "--json")
            )
            return status if condition(status) else None

        return self.wait_until(look)

    def containers(self, *services):
        return json.loads(docker("inspect", *self.compose("ps", "--all", "--quiet", *services).split()))

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def runs(self):
        return sorted(path for path in self.path.glob("runs/*") if path.is_dir())

    def reset(self):
        if self.attached is not None:
            self.attached.kill()
            self.attached.wait()
        self.compose("down", "--volumes", "--timeout", "1")
        for name in ("MUSTER_CONFIG", "COMPOSE_FILE"):
            self.env.pop(name, None)
        shutil.rmtree(self.path / "runs", ignore_errors=True)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    path = tmp_path_factory.mktemp("compose") / "muster"
    shutil.copytree(ROOT, path, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache", "build", "runs", ".env"))
    if os.name == "posix" and os.geteuid() == 0:  # root owns everything anyway, so the checkout is someone else's
        os.chown(path / "configs", 4321, 4321)
    project = Project(path)
    yield project
    subprocess.run(["docker", "image", "rm", "--no-prune", f"{project.name}-muster"], capture_output=True)


@pytest.fixture
def project(checkout):
    yield checkout
    checkout.reset()


def crash(container):
    """Kills the `muster` process in a container, as running out of memory would."""
    script = "import psutil; (entrypoint,) = psutil.Process(1).children(); entrypoint.children()[0].kill()"
    subprocess.run(["docker", "exec", container, "python", "-c", script])  # which may die with its container


def hosts_collecting(status):
    return {worker["host"] for worker in status["workers"] if worker["steps_per_second"]}


def test_up_solves_cartpole_and_then_runs_an_edited_config_from_the_same_image(project):
    assert project.up().finish(seconds=1500) == 0, project.output

    (run,) = project.runs
    assert summary(run)["stop_reason"] == "eval_return", project.output
    containers = project.containers()
    assert [(each["State"]["ExitCode"], each["RestartCount"]) for each in containers] == [(0, 0)] * 4
    assert {path.stat().st_uid for path in [run.parent, *run.parent.rglob("*")]} == {project.configs.stat().st_uid}
    assert (run.parent / "token").read_text().strip() not in project.output
    (image,) = {each["Image"] for each in containers}
    assert docker("run", "--rm", image, "id", "-u").strip() != "0"

    config = project.configs / "cartpole_ppo.py"
    original = config.read_text()
    try:
        config.write_text(original + "config.stop = dict(env_steps=1024)\n")
        assert project.up().finish() == 0, project.output
    finally:
        config.write_text(original)

    assert [summary(run)["stop_reason"] for run in project.runs] == ["eval_return", "env_steps"]
    assert {each["Image"] for each in project.containers()} == {image}


def test_a_run_is_scaled_loses_containers_is_stopped_and_resumed_and_is_still_solved(project):
    (project.configs / "held_back.py").write_text(HELD_BACK)
    (project.configs / "hold").touch()
    project.env["MUSTER_CONFIG"] = "held_back"
    project.up().wait_until(lambda: project.output.count("Joined run") >= 3)
    assert project.compose("port", "coordinator", "7470").startswith("127.0.0.1:")
    project.wait_until(lambda: {each["State"]["Health"]["Status"] for each in project.containers()} == {"healthy"})

    project.compose("up", "--detach", "--no-recreate", "--scale", "collector=3")
    killed, crashed, _ = sorted(hosts_collecting(project.wait_for_status(lambda s: len(hosts_collecting(s)) == 3)))

    docker("kill", killed)  # a container's host name is its id
    crash(crashed)
    status = project.wait_for_status(lambda s: s["restarts"] >= 2 and crashed in hosts_collecting(s))
    assert killed not in hosts_collecting(status)

    joins = project.output.count("Joined run")
    (project.configs / "held_back.py").write_text("not yet valid Python")  # which no restarted role may run
    crash(crashed)
    crash(project.containers("coordinator")[0]["Id"])
    project.wait_until(
        lambda: project.output.count("Training held_back") == 2 and project.output.count("Joined run") > joins
    )
    project.wait_for_status(lambda s: s["env_steps"] > status["env_steps"] and len(s["workers"]) == 3)

    project.compose("stop")
    project.finish()
    (run,) = project.runs
    assert summary(run)["stop_reason"] == "interrupted"

    (project.configs / "hold").unlink()
    (project.configs / "held_back.py").write_text(HELD_BACK)
    assert project.up().finish() == 0, project.output
    assert project.runs == [run]
    assert (summary(run)["stop_reason"], summary(run)["dropped_steps"]) == ("eval_return", 0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("policy=dict(type='ppo', gama=0.9), env=dict(id='CartPole-v1')", "policy.gama"),
        ("policy=dict(type='ppo'), env=dict(id='CartPol-v1')", "CartPol"),
        ("policy=dict(type='ppo'), env=dict(id='CartPole-v1'), system=dict(learner_device='cuda:99')", "cuda:99"),
    ],
    ids=["found by the coordinator", "found by a collector", "found by the learner"],
)
def test_a_bad_config_shows_its_error_and_ends(project, mistake, message):
    (project.configs / "bad.py").write_text(f"config = dict({mistake})\n")
    project.env["MUSTER_CONFIG"] = "configs/bad.py"

    project.up().finish()

    assert any("Error:" in line and message in line for line in project.output.splitlines()), project.output
    (coordinator,) = project.containers("coordinator")
    assert (coordinator["State"]["ExitCode"], coordinator["RestartCount"]) == (2, 0)
    assert not project.compose("ps", "--quiet").strip()


def test_a_worker_that_finds_the_run_over_goes_without_an_error(project):
    project.compose("build")
    assert project.up("--no-deps", "collector").finish(seconds=120) == 0
    assert [(each["State"]["ExitCode"], each["RestartCount"]) for each in project.containers()] == [(0, 0)] * 2


def test_a_simulator_on_the_host_solves_cartpole_through_the_published_port(project):
    project.env["COMPOSE_FILE"] = os.pathsep.join(["compose.yaml", "docker/compose.external.yaml"])
    project.env |= {"MUSTER_CONFIG": "cartpole_external", "MUSTER_SIMULATOR_PORT": "0"}
    project.up().wait_until(lambda: project.output.count("Joined run") >= 2)
    key, address = (
        project.compose("exec", "-T", "coordinator", "muster", "key"),
        project.compose("port", "collector", "7480"),
    )

    serve([gymnasium.make("CartPole-v1") for _ in range(16)], address.strip(), key, patience_seconds=60)

    assert project.finish() == 0, project.output
    assert summary(project.runs[0])["stop_reason"] == "eval_return"


def test_a_new_project_trains_its_env_and_an_edit_rebuilds_nothing(tmp_path):
    create_project(str(tmp_path / "my project"), "ppo", with_agents=False)
    project = Project(tmp_path / "my project")
    env, requirements = project.path / "my_env.py", project.path / "requirements.txt"
    try:
        assert project.up().finish(seconds=1500) == 0, project.output
        assert [summary(run)["stop_reason"] for run in project.runs] == ["eval_return"]
        (image,) = {each["Image"] for each in project.containers()}

        env.write_text(env.read_text().replace("reward = 1 -", "reward = 100 -"))
        assert project.up("--build").finish() == 0, project.output
        assert summary(project.runs[1])["best_eval_return"] > 4000
        assert {each["Image"] for each in project.containers()} == {image}

        requirements.write_text("setuptools")
        project.up().finish()
        assert "requirements.txt has changed since the image was built" in project.output
    finally:
        project.reset()
        subprocess.run(["docker", "image", "rm", "--no-prune", f"{project.name}-muster"], capture_output=True)


def test_the_gpu_file_changes_the_learner_alone(project):
    def services(*files):
        options = [f"--file={file}" for file in files]
        return json.loads(project.compose(*options, "config", "--format", "json"))["services"]

    plain, gpu = services("compose.yaml"), services("compose.yaml", "docker/compose.gpu.yaml")
    assert [name for name in plain if plain[name] != gpu[name]] == ["learner"]
    assert gpu["learner"]["command"] == [*plain["learner"]["command"], "--device=cuda"]
    assert gpu["learner"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
