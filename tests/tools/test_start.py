import ast
import re
import shutil
import subprocess
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT, python
from tools import install


class Project:
    """A project whose commands are recorded, not run."""

    def __init__(self, root):
        self.root, self.calls, self.modules, self.failing = root, [], [], None
        for file in ("requirements.txt", "pyproject.toml"):
            shutil.copy(ROOT / file, root)

    def call(self, command):
        self.modules.append(command[2])
        self.calls.append("venv" if command[2] == "venv" else command[5])
        interpreter = install.Environment(self.root).python
        interpreter.parent.mkdir(parents=True, exist_ok=True)
        interpreter.touch()
        return int(self.calls[-1] == self.failing)

    def set_up(self, torch=None):
        self.calls = []
        install.Environment(self.root).set_up(torch, for_tests=False)
        return self.calls


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.setattr(subprocess, "call", project.call)
    return project


def test_only_what_changed_is_installed(project):
    assert project.set_up() == ["venv", "-r", "--no-deps"]
    assert project.set_up() == []
    (project.root / "requirements.txt").write_text("tqdm==4.66.0")
    assert project.set_up() == ["-r"]


def test_an_interrupted_install_resumes_and_redoes_a_half_unpacked_package(project):
    project.failing = "-r"
    with pytest.raises(OSError, match="run the same command"):
        project.set_up()
    packages = project.root / ".venv/lib/python3/site-packages"
    for name in ("whole.dist-info/INSTALLER", "half.dist-info/METADATA"):
        (packages / name).parent.mkdir(parents=True)
        (packages / name).touch()
    project.failing = None
    assert project.set_up() == ["-r", "--no-deps"]
    assert [path.name for path in packages.iterdir()] == ["whole.dist-info"]


def test_the_torch_build_is_remembered_and_can_be_changed(project, monkeypatch):
    monkeypatch.setattr(install.torch_arguments, "__defaults__", ("win32",))
    assert project.set_up("xpu") == ["venv", "--index-url", "-r", "--no-deps"]
    assert project.set_up() == project.set_up("xpu") == []
    assert project.set_up("cpu") == ["--index-url"]


def test_other_releases_replace_their_own_pins_and_the_last_install(project):
    pins = project.root / "tests/releases/newest.txt"
    pins.parent.mkdir(parents=True)
    project.set_up()
    for version, installs in (("1", 1), ("1", 0), ("2", 1)):
        pins.write_text(f"torch=={version}")
        (stale := project.root / ".venv/newest/stale").mkdir(parents=True, exist_ok=True)
        project.calls = []
        install.Environment(project.root).add_releases("newest")
        assert (len(project.calls), stale.exists()) == (installs, not installs)
    kept = (project.root / ".venv/newest.txt").read_text()
    assert "\ntorchvision==" in kept and "\ntorch==" not in kept


def test_uv_installs_the_rest_when_it_is_asked_for(project, monkeypatch):
    monkeypatch.setenv("NBUTILS_INSTALLER", "uv")
    assert [call.partition("==")[0] for call in project.set_up()] == ["venv", "uv", "-r", "--no-deps"]
    assert project.modules == ["venv", "pip", "uv", "uv"]


def test_torch_arguments():
    pins = "torch==2.1.0\ntorchvision==0.16.0 ; os_name == 'nt'\ntorchao==1"
    expected = [
        "--index-url",
        "https://download.pytorch.org/whl/xpu",
        "torch==2.1.0+xpu",
        "torchvision==0.16.0+xpu",
    ]
    assert install.torch_arguments("xpu", pins, "win32") == expected
    assert install.torch_arguments("cpu", pins, "darwin") == []
    with pytest.raises(ValueError, match="macOS"):
        install.torch_arguments("cuda", pins, "darwin")


@pytest.mark.parametrize("version", [(3, 10, 0), (3, 15, 0)])
def test_an_unsupported_python_gets_one_line(version):
    ast.parse((ROOT / "start.py").read_text(), feature_version=(3, 4))
    result = python("-c", f"import sys, start; sys.version_info = {version}; start.main()")
    assert result.returncode == 2
    assert re.fullmatch(r"This needs Python 3\.11 to 3\.14, not .*\n", result.stderr)


def test_an_unknown_notebook_is_refused_before_anything_is_installed():
    result = python("start.py", "refresh", "99")
    assert (result.returncode, result.stdout) == (2, "")
    assert "01_devices_and_auto" in result.stderr


def test_requirements_pin_all_that_the_package_asks_for():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(re.match(r"([\w-]+)==(\S+)", line).groups() for line in lines if line[:1].isalnum())
    for wanted in map(Requirement, requires("accelerator-notebooks")):
        if wanted.name != "accelerator-notebooks":
            assert pins[canonicalize_name(wanted.name)] in wanted.specifier


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.11", "3.14"])
@pytest.mark.parametrize(
    "system", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin", "x86_64-manylinux_2_35"]
)
def test_requirements_resolve_to_wheels(system, version):
    files = ["requirements.txt", "tests/software_gpu/requirements.txt"]
    target = ["--python-platform", system, "--python-version", version, "--only-binary", ":all:"]
    result = python("-m", "uv", "pip", "compile", *files, *target, env={"MACOSX_DEPLOYMENT_TARGET": "14.0"})
    if "Failed to fetch" in result.stderr:
        pytest.skip("this needs the package index; run it again with a network")
    assert result.returncode == 0, result.stderr
