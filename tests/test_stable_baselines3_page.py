"""The page for users of Stable-Baselines3 stays true."""

import re

from muster.entry import train
from tests.support.runs import ROOT

PAGE = (ROOT / "docs" / "stable-baselines3.md").read_text("utf-8")


def test_the_worked_config_learns():
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names := {})
    config = names["config"]
    config["stop"]["eval_return"] = 100  # random play scores about 22
    config["policy"]["eval"] = dict(episodes=4, every_steps=2048)
    assert train(config, dir="run", serial=True)["stop_reason"] == "eval_return"


def test_the_keys_in_its_table_exist():
    settings = (ROOT / "docs" / "settings.md").read_text("utf-8")
    keys = re.findall(r"`((?:learn|collect|model|eval|stop|system)\.[\w.]+)`", PAGE)
    assert len(keys) > 25
    assert [key for key in keys if f"`{key}`" not in settings and f"`policy.{key}`" not in settings] == []
