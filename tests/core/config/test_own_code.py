"""Which files are a user's code, that they are imported as they were pinned, and what travels with them."""

import importlib
import inspect
import os
import py_compile
import sys
from pathlib import Path
from types import ModuleType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.core.config import packing
from muster.core.config.bundle import Bundle
from muster.core.config.code import hide_in_command, resolve, secrets_in
from muster.core.config.own_code import OwnCode
from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError
from tests.support.projects import FILES, flip_pay, forget_modules, own_imports, write_files  # noqa: F401

NEIGHBOURS = {
    "own_a.py": "",
    "own_other.py": "",
    "own_pkg/__init__.py": "",
    "own_pkg/b.py": "from . import c",
    "own_pkg/c.py": "",
    "own_space/deep/d.py": "from ..e import x",
    "own_space/e.py": "x = 1",
    "src/own_f.py": "",
    "muster/entry/__init__.py": "",
    "venv/pyvenv.cfg": "",
    "venv/g.py": "",
    "runs/first/journal.sqlite": "",
    "runs/first/h.py": "",
}
PACKAGE = "own_pkg/__init__.py own_pkg/b.py own_pkg/c.py"
ALL = " ".join(name for name in NEIGHBOURS if not name.startswith(("venv", "runs")))
IMPORTS = {
    "import json; from muster.entry import derive": "",
    "def later():\n    import own_a": "own_a.py",
    "from own_pkg import b": PACKAGE,
    "from own_pkg import *": PACKAGE,
    "import own_space.deep.d": "own_space/deep/d.py own_space/e.py",
    "env = dict(id='own_a:Maze-v0', type='own_other')": "own_a.py",
    "env = dict(factory='own_' + 'a'.lower() + ':make')": "own_a.py",
    "def later():\n    derive('project/own_a.py')": "own_a.py",
    "import sys\ndef later():\n    import own_f\n    sys.path.append(here / 'src')": "src/own_f.py",
    "def later():\n    importlib.import_module('own_a')": "own_a.py",
    "def later():\n    importlib.import_module(name)": ALL,
    "def later():\n    importlib.import_module('.b', package='own_pkg')": ALL,
    "def later():\n    register('Maze-v0', entry_point=f'{name}:Maze')": ALL,
}


def pinned(path):
    return ConfigSource.of(path).pin()[0]


@pytest.mark.parametrize("line", IMPORTS)
def test_the_code_is_the_config_and_what_it_imports_from_beside_it(line):
    path = write_files("project", NEIGHBOURS | {"task.py": f"env = None\n{line}\nconfig = dict(env=env)"})
    assert set(pinned(path).code.files) == {"task.py", *IMPORTS[line].split()}


def test_a_class_is_not_taken_for_its_module_where_case_is_ignored():
    files = {"task.py": "from own_pkg import Maze", "own_pkg/__init__.py": "", "own_pkg/maze.py": ""}
    path, access, is_file = write_files(".", files), os.access, Path.is_file
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: access(str(path).replace("Maze", "maze"), mode))
        patch.setattr(Path, "is_file", lambda path: is_file(Path(str(path).replace("Maze", "maze"))))
        patch.setattr("muster.core.config.imports.read_source", lambda path: files.get(path.name, "").encode())
        assert set(OwnCode.read(path).files) == {"task.py", "own_pkg/__init__.py"}


def test_a_dict_has_the_code_of_its_script_or_of_what_its_notebook_has_imported(monkeypatch):
    script = write_files(".")
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    monkeypatch.setitem(sys.modules, "own_sim", ModuleType("own_sim"))
    assert set(pinned({}).code.files) == {"own_sim.py", "own_pay.py"}
    main.__file__ = str(script)
    assert set(pinned({}).code.files) == set(FILES)


def test_line_ends_a_bom_and_the_folder_make_no_difference_to_the_hash():
    windows = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in FILES.items()}
    here, there = (OwnCode.read(write_files(*each)).manifest for each in [("a", FILES), ("b c/d", windows)])
    assert here == there
    flip_pay("a")
    assert OwnCode.read(Path("a/task.py")).manifest.sha256 != here.sha256


@pytest.mark.parametrize("mishap", [flip_pay, lambda _: [path.unlink() for path in Path().glob("*.py")]])
def test_pinned_code_outlasts_its_files(mishap):
    source = ConfigSource(path := write_files("."), code=OwnCode.read(path))
    mishap(".")
    with source.code.imported():
        assert source.load().config["env"]["factory"]().step(0)[1] == 1
        assert inspect.getsource(sys.modules["own_pay"]) == FILES["own_pay.py"]
    assert sys.modules["own_pay"].__file__ == str(path.with_name("own_pay.py"))


def test_an_edit_to_a_file_that_is_run_by_its_path_stops_the_run():
    text = "import runpy\nconfig = dict(seed=runpy.run_path('own_pay.py')['PAY'])"
    source = pinned(path := write_files(".", FILES | {"task.py": text}))
    path.write_text("edited")
    assert source.load().config["seed"] == 1
    flip_pay(".")
    with pytest.raises(ConfigError, match=r"own_pay\.py has been edited"):
        source.load()


@pytest.mark.parametrize("name", ["own_pay", "own_space.pay"])
@pytest.mark.parametrize(("line", "pay"), [("", 1), ("import sys; sys.path.insert(0, 'old')", -1)])
def test_an_old_copy_on_the_python_path_is_not_run_unless_the_config_asks(name, line, pay):
    file = name.replace(".", "/") + ".py"
    sys.path.insert(0, str(write_files("old", {file: "PAY = -1"}).parent))
    source = pinned(write_files("new", {"task.py": f"{line}\nconfig = dict(x='{name}:PAY')", file: "PAY = 1"}))
    with source.code.imported():
        assert resolve(f"{name}:PAY", "x") == pay


@pytest.mark.parametrize("line", ["", "import own_pay"])
def test_configs_that_are_only_loaded_get_their_own_modules_too(line):
    for pay in (1, 2, 1):
        files = {"task.py": f"{line}\nconfig = dict(x='own_pay:PAY')", "own_pay.py": f"PAY = {pay}"}
        assert resolve(ConfigSource.of(write_files(str(pay), files)).load().config["x"], "x") == pay


def test_a_stale_pyc_is_not_run():
    path = write_files(".", {"task.py": "from own_pay import PAY\nconfig = dict(seed=PAY)", "own_pay.py": "PAY = +1\n"})
    py_compile.compile("own_pay.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    flip_pay(".")
    assert ConfigSource.of(path).pin()[1].config["seed"] == -1


def test_a_module_that_the_config_generates_is_pinned_as_generated():
    for pay in (1, 20):
        forget_modules()
        text = f"import pathlib\npathlib.Path('own_pay.py').write_text('PAY = {pay}')\nimport own_pay\n"
        source, loaded = ConfigSource.of(write_files(".", {"task.py": f"{text}config = dict(seed=own_pay.PAY)"})).pin()
        assert (loaded.config["seed"], source.code.files["own_pay.py"]) == (pay, f"PAY = {pay}".encode())


def test_one_process_gets_each_edit_and_each_folders_own_modules():
    def pay(path):
        with (source := pinned(path)).code.imported():
            return source.load().config["env"]["factory"]().step(0)[1]

    first, second = write_files("first"), write_files("second", FILES | {"own_pay.py": "PAY = 7"})
    assert pay(first) == 1
    flip_pay("first")
    assert [pay(first), pay(second), pay(first), pay(second)] == [-1, 7, -1, 7]
    write_files("second", {"own_pay.py": "PAY = 80"})
    assert importlib.reload(sys.modules["own_pay"]).PAY == 80  # the user's own imports are left alone


def test_code_and_data_travel_but_runs_and_secrets_do_not(monkeypatch):
    monkeypatch.setattr(packing, "MAX_FILE_BYTES", 1000)
    sent = FILES | {"levels/1 a.json": "[]", "tokenizer.py": "token = 'word'"}
    never = [".env", ".ssh/key", "venv/pyvenv.cfg", "venv/x.py", "runs/a/journal.sqlite", "runs/a/token"]
    secrets = {"runs/token": "", "prod.env": "", "tls/a.pem": "", "credentials.json": "", "login.txt": "me hunter2"}
    secrets |= {"deploy": "-----BEGIN PRIVATE KEY-----", "s.yaml": 'api_key: "abcdef123"', "db": "x://me:pw@host"}
    others = dict.fromkeys(never, "") | {"weights.bin": "x" * 1001, "nohup.out": ""}
    code = OwnCode.read(write_files("here", sent | secrets | others))
    if os.name == "posix":
        Path("here/settings").symlink_to(".env")
        secrets["settings"] = ""

    bundle, notices = packing.pack_for_workers(code, ["hunter2"])
    there = bundle.unpack(Path("there")).parent

    assert os.access(there / "own_sim.py", os.X_OK)  # as a simulator's program has to be
    assert {path.relative_to(there).as_posix(): path.read_text() for path in there.rglob("*.*")} == sent
    assert {notice.partition(" is not sent")[0] for notice in notices} == {"weights.bin", *secrets}
    assert set(packing.pack_folder(code).bundle.files) == {*sent, *secrets, "nohup.out"}  # as Ray sends it


SECRET_TEXTS = {
    ("requirements.txt", "git+https://ghp_a1b2c3d4e5f6g7h8i9j0@host/sim.git"): True,
    ("sim.yaml", "password: hunter22  # the lab's\r\nsize: 3"): True,
    ("start.sh", "export MUSTER_TOKEN=abcdef0123\nmuster"): True,
    ("aws.ini", "aws_secret_access_key = abcd/efgh"): True,
    ("upload.py", "TOKEN = 'ghp_a1b2c3'"): True,
    ("requirements.txt", "git+ssh://git@host/sim.git"): False,
    ("compose.yaml", "MUSTER_TOKEN: ${MUSTER_TOKEN:-}\npassword:\n  length: 3"): False,
    ("game.py", "secret = 'treasure'\ntoken = '<extra_0>'\npassword = options.password\n"): False,
    ("login.py", "API_KEY = 'SIM_API_KEY'  # for db://<user>:<password>@host\ninput('Password: ').strip('.')"): False,
}


@pytest.mark.parametrize(("name", "text"), SECRET_TEXTS)
def test_secrets_are_told_from_ordinary_text(name, text):
    bundle, _ = packing.pack_for_workers(OwnCode.read(write_files(".", {"task.py": "", name: text})), [])
    assert (name not in bundle.files) == SECRET_TEXTS[name, text]


def test_code_that_holds_a_secret_of_the_config_is_not_offered():
    config = dict(env=dict(kwargs=dict(url="db://me:open-sesame@host", args=["--token", "t0ken"], tokens=3)))
    assert list(secrets_in(config)) == ["open-sesame", "t0ken"]
    code = OwnCode.read(write_files(".", FILES | {"own_pay.py": "WORDS = 'open-sesame'"}))
    with pytest.raises(ConfigError, match=r"a secret in own_pay\.py"):
        packing.pack_for_workers(code, secrets_in(config))


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_BYTES", "home"])
def test_of_a_huge_folder_or_the_home_folder_workers_get_only_the_code(limit, monkeypatch, tmp_path):
    code = OwnCode.read(write_files(".", FILES | {"diary.txt": "Dear diary"}))
    if limit == "home":
        monkeypatch.setattr(Path, "home", lambda: tmp_path)
    else:
        monkeypatch.setattr(packing, limit, 3)
        with pytest.raises(ConfigError, match="Move the config"):
            packing.pack_folder(code)
    bundle, (notice,) = packing.pack_for_workers(code, [])
    assert set(bundle.files) == set(FILES) and "Only the config and its modules" in notice


@given(st.dictionaries(st.text("abé ", min_size=1), st.binary(), min_size=1), st.data())
def test_a_bundle_passes_with_its_own_hash_and_no_change_to_it_does(files, data):
    name = data.draw(st.sampled_from(sorted(files)))
    bundle, rest = Bundle(config=name, files=files), {key: files[key] for key in files if key != name}
    sha256 = bundle.manifest.sha256
    assert Bundle.verified(bundle.model_dump_json().encode(), sha256, "It") == bundle
    changed = [files | {name: files[name] + b"\n"}, files | {"z": b""}, rest, rest | {"z": files[name]}]
    for other in (Bundle(files=files), *(Bundle(config=name, files=each) for each in changed)):
        with pytest.raises(ConfigError, match="does not have the hash"):
            Bundle.verified(other.model_dump_json().encode(), sha256, "It")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--set", "env.kwargs.password=hunter2"],
        ["--set=env.kwargs.api_key = x hunter2"],
        ["--set", "env.kwargs=dict(size=3, token='a hunter2')"],
        ["--set", 'env.kwargs={"secret": "hunter2"}'],
        ["--set", "env.kwargs.credentials.user=hunter2"],
        ["--set", "env.kwargs.args=['--password', 'hunter2']"],
        ["--set", "env.kwargs.url=db://me:hunter2@host"],
        ["--api-key", "hunter2"],
        ["--repository", "https://hunter2-and-twenty-more@host"],
    ],
)
def test_a_recorded_command_has_no_secret(arguments):
    shown = " ".join(hide_in_command(["muster", *arguments, "--seed", "3"], []))
    assert "hunter2" not in shown and "***" in shown and shown.endswith(" --seed 3")


def test_a_secret_of_the_config_is_hidden_under_any_option(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "-phunter2"])
    assert pinned(dict(env=dict(kwargs=dict(password="hunter2")))).code.origin.command == ["train.py", "-p***"]
