"""`fuseplane check`: choosing checks, outliving their failures, and the report."""

import json
import shlex
import subprocess
import sys

import pytest
import torch

from fuseplane.testing.cases import Case

NORM, QUANTIZE = "kernel/flawed_rms_norm/rms_norm", "kernel/flawed_quantize/quantize"
SWAPS = "attention/flawed_cache/swaps"


@pytest.fixture
def check(command, flawed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, fault=""):
        config = json.dumps({"flawed": {"fault": fault}})
        return command("check", "--platform", "flawed", "--additional-config", config, *words)

    return run


def report_in(folder):
    return json.loads((folder / "fuseplane-check-flawed.json").read_text())


def statuses_in(folder):
    return {one["name"]: one["status"] for one in report_in(folder)["checks"]}


def test_a_crash_costs_one_check_and_the_report_names_what_ran(check, tmp_path):
    status, out, _ = check("--only", NORM, SWAPS, fault="crash")
    assert status == 1
    assert statuses_in(tmp_path) == {NORM: "failed", SWAPS: "passed"}
    assert all(words in out for words in ("SIGSEGV", "flawed.py", "failing input: rms_norm(", "a step of 3 tokens"))
    report = report_in(tmp_path)
    assert (report["device"], report["emulated"]) == ("A flawed one", False)
    assert report["versions"]["torch"] == torch.__version__
    assert report["commit"] is None or len(report["commit"].split()[0]) == 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "other", "message"),
    [("ruined device", QUANTIZE, "an illegal address"), ("exit", SWAPS, "exited with status 3")],
)
def test_the_next_check_gets_a_new_process(check, tmp_path, fault, other, message):
    status, out, _ = check("--only", NORM, other, fault=fault)
    assert (status, statuses_in(tmp_path)) == (1, {NORM: "failed", other: "passed"})
    assert message in out


@pytest.mark.slow
def test_a_hang_is_ended(check):
    status, out, _ = check("--only", NORM, "--timeout", 5, fault="hang")
    assert status == 1
    assert "no progress for 5 s" in out


@pytest.mark.slow
def test_the_printed_line_repeats_the_failure(check, command):
    out = check("--only", "kernel/flawed_rms_norm", "--seed", 7, fault="rows past a tile").out
    failure, line = out[out.index("FAILED") :].split("repeat it with: ")
    again = command(*shlex.split(line.splitlines()[0])[1:])
    assert again.status == 1
    assert failure in again.out


@pytest.mark.slow
def test_a_wrong_collective_is_caught_on_two_ranks(check, tmp_path):
    name = "kernel/flawed_all_reduce/all_reduce"
    status, out, _ = check("--only", name, "collectives/group", fault="mean for a sum")
    assert (status, statuses_in(tmp_path)) == (1, {name: "failed", "collectives/group": "passed"})
    assert "on 2 ranks" in out


def test_checks_are_chosen_by_prefix_pattern_and_sample(check):
    def listed(*words):
        return check("--list", *words).out.split()

    assert listed("--only", "attention", "--skip", "*/copies") == ["attention/flawed_cache/pages", SWAPS]
    kinds = {name.split("/")[0] for name in listed()}
    sample = listed("--sample", len(kinds))
    assert sorted(name.split("/")[0] for name in sample) == sorted(kinds)
    assert sample != listed("--sample", len(kinds), "--seed", 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--only", "kernel/flawed_rms_norm/rmsnorm"], f"did you mean {NORM}"),
        (["--skip", "*"], "leaves no check"),
        (["--report", "absent/report.json"], "cannot be written"),
        (["--model", "absent"], "has no config.json"),
        (["--sample", "0"], "sample"),
        (["--platform", "cpu", "--emulate=kernels"], "no emulator"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(check, tmp_path, words, message):
    status, _, err = check(*words)
    assert status == 2
    assert message in err
    assert not list(tmp_path.glob("*.json"))


def test_a_users_model_gets_a_check(flawed, run_here, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "config.json").write_text(json.dumps(Case("Mistral").config(0) | {"sliding_window": 3}))
    settings = {"platform": "flawed", "additional_config": {"flawed": {"fault": "ignored window"}}, "model": folder}
    assert "after position 3 " in run_here("model/mine/16", **settings).message


@pytest.mark.slow
def test_the_command_needs_no_pytest(tmp_path):
    (tmp_path / "pytest.py").write_text("raise ImportError('not installed')")
    words = ["check", "--platform", "cpu", "--only", "attention/*/swaps"]
    script = f"from fuseplane.cli import main; raise SystemExit(main({words}))"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed" in done.stdout
