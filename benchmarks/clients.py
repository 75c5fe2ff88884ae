"""Other people's clients against the server: lm-eval beside its own `hf` backend, and guidellm.

Both go in an environment of their own (`pip install "lm-eval[api]" accelerate guidellm`), which `--clients` names.
They run offline, on data that is made here.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from race import SMALL_MODEL
from served import served

CAPITALS = dict(
    pair.split(":")
    for pair in """France:Paris Japan:Tokyo Italy:Rome Egypt:Cairo Peru:Lima Norway:Oslo Kenya:Nairobi Canada:Ottawa
    Australia:Canberra Turkey:Ankara Brazil:Brasília Iceland:Reykjavík Nigeria:Abuja Morocco:Rabat Vietnam:Hanoi
    Switzerland:Bern Pakistan:Islamabad Colombia:Bogotá Moldova:Chișinău Tanzania:Dodoma""".split()  # noqa: SIM905
)
TASKS: dict[str, dict[str, Any]] = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "likelihood": {
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{answer}}.",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": " {{answer}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}
TOLERANCE = 1e-3


def write_tasks(folder: Path) -> None:
    rng, rows = random.Random(0), []
    for country, city in CAPITALS.items():
        choices = sorted([city, *rng.sample([other for other in CAPITALS.values() if other != city], 3)])
        question = f"The capital of {country} is"
        rows.append({"question": question, "answer": city, "choices": choices, "label": choices.index(city)})
    (data := folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": f"capitals_{name}", **source, **task}))


def run(program: Path, folder: Path, *words: str) -> None:
    settings = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    settings["GUIDELLM__MAX_WORKER_PROCESSES"] = "1"  # each of its ten would import torch
    done = subprocess.run([program, *words], cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{program.name} ended with status {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")


def lm_eval(clients: Path, folder: Path, backend: str, arguments: str) -> dict[str, float]:
    tasks, output = ",".join(f"capitals_{name}" for name in TASKS), folder / backend
    words = ["--model", backend, "--model_args", arguments, "--tasks", tasks, "--include_path", str(folder)]
    run(clients / "bin/lm_eval", folder, *words, "--batch_size", "8", "--device", "cpu", "--output_path", str(output))
    results = json.loads(next(output.rglob("results*.json")).read_text())["results"]
    return {
        f"{name} {one['metric']}": results[f"capitals_{name}"][f"{one['metric']},none"]
        for name, task in TASKS.items()
        for one in task["metric_list"]
    }


def guidellm(clients: Path, folder: Path, url: str) -> bool:
    """Whether every request succeeded, with the tokens that it asked for."""
    count, length, report = 8, 8, folder / "guidellm.json"
    options = {
        "backend": f"kind=openai_http,target={url},request_format=/v1/chat/completions",
        "profile": "kind=concurrent,streams=4",
        "constraint": f"kind=max_requests,count={count}",
        "data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={length}",
        "output": f"kind=json,path={report}",
    }
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    run(clients / "bin/guidellm", folder, "run", *words, "--disable-console")
    metrics = json.loads(report.read_text())["benchmarks"][0]["metrics"]
    totals, tokens = metrics["request_totals"], metrics["output_token_count"]["successful"]["mean"]
    print(f"guidellm: {totals}, with {tokens:g} output tokens each")
    return bool(totals["successful"] == totals["total"] == count and tokens == length)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL)
    parser.add_argument("--clients", type=Path, required=True, help="the environment that has the clients")
    parser.add_argument("--only", choices=["lm-eval", "guidellm"])
    args = parser.parse_args()
    clients, checks = args.clients.absolute(), []
    with tempfile.TemporaryDirectory() as name, served(args.model, "--dtype", "float32") as port:
        folder, url = Path(name), f"http://127.0.0.1:{port}"
        if args.only != "guidellm":
            write_tasks(folder)
            arguments = f"model={args.model},base_url={url}/v1/completions,max_retries=1"
            ours = lm_eval(clients, folder, "local-completions", arguments)
            theirs = lm_eval(clients, folder, "hf", f"pretrained={args.model},dtype=float32")
            print(f"{'':28}{'server':>12}{'hf':>12}")
            for metric, score in theirs.items():
                print(f"{metric:28}{ours[metric]:12.5f}{score:12.5f}", flush=True)
                checks.append(abs(ours[metric] - score) <= TOLERANCE * abs(score))
        if args.only != "lm-eval":
            checks.append(guidellm(clients, folder, url))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
