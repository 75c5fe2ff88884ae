"""What the compile cache's key sees of a plugin. tests/levels/test_lowering.py shows that a new key is a miss."""

import sys

import pytest

from fuseplane.plugins import Plugins

FILES = ("acme/plugin/__init__.py", "acme/__init__.py", "acme/passes.py", "acme/csrc/norm.cpp", "acme_kernels.py")


@pytest.fixture
def site(tmp_path, monkeypatch):
    files = dict.fromkeys(FILES, "") | {
        "acme-1.0.dist-info/METADATA": "Name: acme\nVersion: 1.0\n",
        "acme-1.0.dist-info/entry_points.txt": "[fuseplane.backends]\nacme = acme.plugin\n",
        "acme-1.0.dist-info/top_level.txt": "acme\nacme_kernels\n",
        "acme/__pycache__/norm.cache": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for module in ("acme", "acme.plugin"):
        sys.modules.pop(module, None)


def test_any_edit_to_a_plugins_source_changes_it(site):
    seen = [Plugins().fingerprint()["acme"]]
    for name in FILES:
        (site / name).write_text("# edited")
        seen.append(Plugins().fingerprint()["acme"])
    assert len(set(seen)) == len(seen)
    (site / "acme/__pycache__/norm.cache").write_text("written as it runs")
    assert Plugins().fingerprint()["acme"] == seen[-1]
