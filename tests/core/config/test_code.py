"""What a stored config keeps of paths, secrets and spaces."""

from pathlib import Path

import gymnasium
import pytest
from gymnasium import spaces

from muster.core.config.code import differences, restore_code, strip_code
from muster.core.config.source import ConfigSource
from muster.entry import ConfigError, evaluate, train
from muster.policy import load
from tests.support.hosting import small_config

LEVEL = """
from pathlib import Path
config = dict(env=dict(kwargs=dict(level=Path(__file__).parent / "{}" / "level.txt")))
"""


def stored(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "c.py").write_text(text)
    return strip_code(ConfigSource.of(folder / "c.py").load().config)


def test_two_paths_of_one_name_are_told_apart():
    easy, hard = (strip_code(dict(level=Path(name, "level.txt"))) for name in ("easy", "hard"))
    assert differences(hard, easy) == {"level": "hard/level.txt, not easy/level.txt"}


def test_a_moved_project_has_the_same_paths(tmp_path):
    first = stored(tmp_path / "here", LEVEL.format("easy"))
    assert not differences(stored(tmp_path / "there", LEVEL.format("easy")), first)
    assert differences(stored(tmp_path / "there", LEVEL.format("hard")), first)


@pytest.mark.parametrize(
    "kwargs",
    [
        dict(password="hunter2"),
        dict(login=dict(API_KEY="hunter2")),
        dict(tokens=["hunter2"]),
        dict(server="https://me:hunter2@localhost/sim"),
        dict(server="https://me:a/b@hunter2@localhost/sim"),
        dict(server="http://localhost:80/sim?level=1&access_token=hunter2"),
        dict(database="host=here password=hunter2", password_2="hunter2"),
        dict(arguments=["sim", "--password", "hunter2"], command="sim --api-key hunter2"),
    ],
)
def test_a_secret_stays_in_the_local_config(kwargs):
    config = dict(env=dict(kwargs=kwargs | dict(max_tokens=5)))
    sent = strip_code(config)
    assert "hunter2" not in str(sent) and sent["env"]["kwargs"]["max_tokens"] == 5
    assert restore_code(sent, config) == config
    with pytest.raises(ConfigError, match=r"is a secret.*--config"):
        restore_code(sent, None)


def test_a_number_is_a_secret_only_as_a_password():
    kwargs = dict(password=1234, secret=7, use_token=True, url="http://localhost:80/a@b", goal="find the secret room")
    assert strip_code(dict(env=dict(kwargs=kwargs)))["env"]["kwargs"] == kwargs | dict(password={"$code": "a secret"})


def test_no_file_of_a_run_holds_its_password(tmp_path):
    env = dict(factory=lambda password: gymnasium.make("CartPole-v1"), kwargs=dict(password="hunter2"))
    config = small_config(env, dict(eval=dict(episodes=1)))
    train(config, dir="run", serial=True)
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert load("run").act([0, 0, 0, 0]) in (0, 1) and evaluate("run", 1, config=config)["returns"]


def test_a_dict_space_stays_a_space():
    space = spaces.Dict(position=spaces.Box(-1, 1, (2,)))
    config = ConfigSource.of(dict(env=dict(observation_space=space))).load().config
    assert config["env"]["observation_space"] is space
