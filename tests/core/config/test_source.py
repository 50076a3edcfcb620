import json
import math
from collections import OrderedDict
from importlib.metadata import version

import numpy as np
import pytest
from easydict import EasyDict

from muster.core.config.code import restore_code
from muster.core.config.schedule import Schedule
from muster.core.config.section import Section
from muster.core.config.source import BUNDLED, ConfigSource, parse_change
from muster.core.protocol.pacing import Counters
from muster.core.system.errors import ConfigError
from muster.policy.runtime.experiment import Experiment
from muster.policy.settings import scheduled_rates

TEXT = """# Größe
config = dict(
    name="x",
    env=dict(id="CartPole-v1"),
    policy=dict(type="ppo", model=dict(hidden=[32, 32])),
    stop=dict(env_steps=100000),
)
"""
MINIMAL = dict(env=dict(id="CartPole-v1"), policy=dict(type="ppo"))


def parse(config, *changes):
    return Experiment.parse(ConfigSource.of(config).changed(dict(map(parse_change, changes))).load().config)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("100000", "1e5").encode(),
        TEXT.replace("[32, 32]", "(32, 32)").encode(),
        ("from easydict import EasyDict\n" + TEXT.replace("= dict", "= EasyDict")).encode(),
        (
            "import numpy as np\n" + TEXT.replace("100000", "np.int64(1e5)").replace("[32, 32]", "np.full(2, 32)")
        ).encode(),
    ],
    ids=["crlf", "bom", "1e5", "tuple", "easydict", "numpy"],
)
def test_a_config_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    clean, saved = tmp_path / "clean.py", tmp_path / "my configs" / "first try.py"
    clean.write_text(TEXT, "utf-8")
    saved.parent.mkdir()
    saved.write_bytes(data)
    assert json.dumps(parse(saved).json) == json.dumps(parse(clean).json)


@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLED.glob("[!_]*.py")))
def test_a_bundled_config_survives_the_way_to_a_worker(name):
    if name.endswith(("mappo", "league")):
        pytest.importorskip("pettingzoo", reason="it needs Python 3.11")
    sent = json.loads(json.dumps(parse(name).json))
    assert sent["name"] == name
    assert Experiment.parse(restore_code(sent, ConfigSource.of(name).load().config)).json == sent


@pytest.mark.skipif(version("easydict") == "1.13", reason="this EasyDict refuses a key that is no string")
def test_env_arguments_reach_a_worker_as_they_were_given():
    kwargs = dict(size=(3, 4), grid=np.eye(2), limit=math.inf, names={1: "a"}, order=OrderedDict(a=1), items=[1])
    config = EasyDict(MINIMAL | dict(env=dict(id="Any-v0", kwargs=kwargs)))
    sent = json.loads(json.dumps(parse(config).json, allow_nan=False))
    received = restore_code(sent, ConfigSource.of(config).load().config)["env"]["kwargs"]
    assert repr(received) == repr(kwargs)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a=3e-4", 3e-4),
        ("a = [64, 64]", [64, 64]),
        ("a=None", None),
        ("a=true", True),
        ("a=relu", "relu"),
        ("a=ALE/Pong-v5", "ALE/Pong-v5"),
        ("a=x=y", "x=y"),
        ("a=[dict(type='stack', size=2)]", [{"type": "stack", "size": 2}]),
        ("a=__import__('os')", "__import__('os')"),
        ("name=2024", "2024"),
    ],
)
def test_set_reads_literals_and_leaves_the_rest_as_text(text, value):
    assert parse_change(text)[1] == value


def test_set_changes_the_run_and_not_the_callers_dict():
    config = EasyDict(MINIMAL)
    settings = parse(config, "policy.preprocess=[dict(type='stack')]", "policy.preprocess.0.size=3").json["policy"]
    assert settings["preprocess"][0]["size"] == 3
    assert config == MINIMAL


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("policy.learn.learning_rte=1", r"policy\.learn\.learning_rte: unknown key\. Did you mean 'learning_rate'"),
        ("policy.learning_rate=1", r"Did you mean 'learn\.learning_rate'"),
        ("zzz=1", r"zzz: unknown key\. The keys here are: name, seed"),
        ("policy.gamma='0.9'", r"policy\.gamma: must be a number, such as 0\.9, not '0\.9'"),
        ("policy.gamma=1.5", r"policy\.gamma: should be less than or equal to 1, but it is 1\.5"),
        ("policy.learn.learning_rate=fast", r"learning_rate: must be a number"),
        ("policy.learn.learning_rate=dict(start=1, end=0)", r"learning_rate\.env_steps: this key is required"),
        ("policy.learn.epochs=2.5", r"policy\.learn\.epochs: .*integer"),
        ("policy.learn.epochs=True", r"policy\.learn\.epochs: must be a number"),
        ("policy.learn=3", r"policy\.learn: should be a dict"),
        ("tracking=mlflow", r"tracking: .* Write tracking=dict\(mlflow=dict\(\)\)"),
        ("tracking.wandb=True", r"tracking\.wandb: .* Write tracking=dict\(wandb=dict\(\)\)"),
        ("policy.type=pop", r"policy\.type: 'pop' is not built in\. Use 'ppo'"),
        ("policy.type=nowhere:POLICY", r"policy\.type: cannot import"),
        ("env.id=None", r"env: give either id or factory"),
        ("system.collectors=1e9", r"system\.collectors: should be less than or equal to 4096"),
        ("policy.preprocess.3.size=1", r"policy\.preprocess: .*list"),
        ("policy", r"KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named_with_its_cause(change, message):
    with pytest.raises(ConfigError, match=message):
        parse(MINIMAL, change)


def test_a_stop_that_could_never_be_met_is_refused():
    with pytest.raises(ConfigError, match=r"stop\.eval_return needs evaluations"):
        parse(MINIMAL, "stop.eval_return=1", "policy.eval.every_steps=None")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\nconfig = dict(env=missing)", r"line 2: NameError"),
        ("config = dict(", r"SyntaxError"),
        ("settings = {}", r"must define `config`"),
        ("from muster.entry import train\nconfig = {}\ntrain(config)", r"starts a run when it is loaded"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, message):
    (tmp_path / "bad.py").write_text(text)
    with pytest.raises(ConfigError, match=message):
        parse(tmp_path / "bad.py")


def test_a_file_in_utf_16_says_how_to_save_it(tmp_path):
    (tmp_path / "wide.py").write_text("config = {}", "utf-16")
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        ConfigSource.of(tmp_path / "wide.py").load()


def test_a_built_in_policy_does_not_stand_in_for_the_runs_own():
    with pytest.raises(ConfigError, match=r"policy\.type is your own code \(Policy\), but the --config file has 'ppo'"):
        restore_code(dict(policy=dict(type={"$code": "Policy"})), dict(policy=dict(type="ppo")))


def test_two_schedules_of_one_key_are_refused():
    class Critic(Section):
        rate: Schedule = 0.5

    class Both(Section):
        critic: Critic = Critic()
        rate: Schedule = 0.1

    with pytest.raises(ConfigError, match="two schedules have the key 'rate'"):
        scheduled_rates(Both(), Counters(env_steps=0, version=0))


def test_a_misspelt_bundled_name_gets_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean cartpole_ppo"):
        parse("cartpole-ppo")


def test_schedules_follow_their_formulas():
    linear, exponential = (Schedule(start=3, end=1, env_steps=100, type=kind) for kind in ("linear", "exp"))
    assert [linear.at(steps) for steps in (0, 25, 100, 500)] == [3, 2.5, 1, 1]
    assert exponential.at(200) == pytest.approx(1 + 2 / math.e**2)
