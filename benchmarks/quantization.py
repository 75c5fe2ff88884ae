"""Size, perplexity, KL divergence and speed of each quantisation scheme, beside llama.cpp's files on the same text.

    quantization.py --calibration other.txt --gguf Q4_K_M.gguf --llama-perplexity BIN/llama-perplexity BF16.gguf

Quality follows llama.cpp's method: windows of 512 tokens, of which the second half is scored. The rise and the
divergence are against the same engine's 16-bit weights. The default text is the Python reference in the interpreter.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch
from gguf import GGUFReader
from race import MAX_LEN, MAX_SEQS, SMALL_MODEL, tokens_per_second

from fuseplane import LLM, SamplingParams
from fuseplane.backend import QuantScheme, WeightScheme
from fuseplane.loading.online import ONLINE_SCHEMES
from fuseplane.loading.weights import stored_weights

WINDOW = 512
FIRST_SCORED = WINDOW // 2
WORKLOADS = ("single", "prefill", "batch32")
# Schemes that come only in checkpoints. Here the loader rounds to them without calibration, and leaves the embedding.
CHECKPOINT_SCHEMES = {
    "w8a8": WeightScheme("int8", activations=QuantScheme("int8", "token")),
    "w4-g64": WeightScheme("int4", 64, scale_dtype="float16", has_zeros=True),
    "fp8-block": WeightScheme("fp8", 64, 64),
    "nvfp4": WeightScheme("nvfp4", 16, scale_dtype="bfloat16"),
    "mxfp4": WeightScheme("mxfp4", 32, scale_dtype="bfloat16"),
}


def logprobs(llm: LLM, window: list[int]) -> torch.Tensor:
    """[scored positions, vocabulary]. They are read from the runner, since a request would get each as an object."""
    engine, rows = llm.engine.local, dict[int, Any]()
    execute = engine.execute

    def record(batch: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = execute(batch, *args, **kwargs)
        positions = [chunk.end - 1 for chunk in batch.chunks if chunk.samples]
        positions += [position for chunk in batch.chunks for position in chunk.scored]
        rows.update(zip(positions, engine.runner.read("logits", range(len(positions))), strict=True))
        return tokens

    with patch.object(engine, "execute", record):
        llm.generate({"prompt_token_ids": window}, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return torch.stack([torch.from_numpy(rows[one]) for one in range(FIRST_SCORED, WINDOW - 1)]).log_softmax(-1)


def quality(llm: LLM, windows: list[list[int]], truths: list[torch.Tensor]) -> tuple[float, torch.Tensor]:
    """The perplexity, and each position's KL divergence. The first model that is scored fills `truths`."""
    losses, divergences = [], []
    for index, window in enumerate(windows):
        own = logprobs(llm, window)
        if index == len(truths):
            truths.append(own)
        losses.append(-own.gather(1, torch.tensor(window[FIRST_SCORED + 1 :])[:, None]))
        divergences.append((truths[index].exp() * (truths[index] - own)).sum(-1))
    return float(torch.cat(losses).mean().exp()), torch.cat(divergences)


def gguf_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in GGUFReader(path).tensors)


def peer_rows(program: Path, base: Path, files: list[Path], text: str, num_windows: int, folder: Path) -> Iterator[str]:
    """The same files on llama.cpp's own kernels, against its own 16-bit logits."""
    (source := folder / "text.txt").write_text(text, encoding="utf-8")
    flags = [
        "-f",
        source,
        "-c",
        WINDOW,
        "--chunks",
        num_windows,
        "--no-escape",
        "--kl-divergence-base",
        folder / "base",
    ]

    def run(*words: object) -> str:
        done = subprocess.run(list(map(str, (program, *flags, *words))), capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr

    run("-m", base)
    for file in files:
        found = re.findall(r"^Mean +(\S+) *: *([\d.]+) ± *([\d.]+)", run("-m", file, "--kl-divergence"), re.MULTILINE)
        means = {name: (float(mean), float(error)) for name, mean, error in found}
        yield row(f"{file.stem}, llama.cpp", gguf_bytes(file), means["PPL(Q)"][0], means["PPL(base)"][0], *means["KLD"])


def row(name: str, num_bytes: int, perplexity: float, base: float, divergence: float, error: float) -> str:
    rise = perplexity / base - 1
    return f"{name:32}{num_bytes / 2**20:8.1f}{perplexity:12.3f}{rise:+9.2%}{divergence:9.4f} ± {error:.4f}"


def subjects(args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, str | Path, dict[str, Any]]]:
    yield "16-bit", args.model, {}
    for name in args.schemes:
        is_fixed = name == "fixed-point"
        yield (
            name,
            args.model,
            {"additional_config": {"cpu": {"fixed_point": True}}} if is_fixed else {"quantization": name},
        )
    for name in (name for name in ("int4", "w4a16") if args.calibration and name in args.schemes):
        words = ["quantize", args.model, folder / name, "-q", name, "--calibration", args.calibration]
        subprocess.run([sys.executable, "-m", "fuseplane", *words], check=True, stdout=sys.stderr)
        yield f"{name}, calibrated", folder / name, {}
    for path in (*args.saved, *args.gguf):
        yield path.name.removesuffix(".gguf"), path, {}


def main(folder: Path) -> None:
    ONLINE_SCHEMES.update({name: (scheme, None) for name, scheme in CHECKPOINT_SCHEMES.items()})
    schemes = ["fixed-point", *(name for name in ONLINE_SCHEMES if name != "int4_mixed")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=SMALL_MODEL)
    add("--schemes", nargs="*", choices=schemes, default=schemes)
    add("--text", type=Path)
    add("--windows", type=int, default=32)
    add("--rounds", type=int, default=3, help="of each workload; the figure is the median, and 0 skips them")
    add("--calibration", type=Path, help="another text, on which `fuseplane quantize` makes the 4-bit schemes too")
    add("--saved", nargs="*", type=Path, default=[], help="folders that `fuseplane quantize` has written")
    add("--gguf", nargs="*", type=Path, default=[], help="quantised files of the same model")
    add("--llama-perplexity", nargs=2, type=Path, metavar=("PROGRAM", "GGUF"), help="and the model's 16-bit file")
    args = parser.parse_args()
    text = args.text.read_text() if args.text else " ".join(" ".join(dict.fromkeys(topics.values())).split())
    if args.calibration and text[:256] in args.calibration.read_text():
        raise SystemExit("the calibration text holds the text that is scored; give another")

    print(f"{'':32}{'MiB':>8}{'perplexity':>12}{'rise':>9}{'KL divergence':>18}")
    windows: list[list[int]] = []
    truths: list[torch.Tensor] = []
    llms, base = {}, 0.0
    for name, model, settings in subjects(args, folder):
        llm = llms[name] = LLM(model, max_model_len=MAX_LEN, max_num_seqs=MAX_SEQS, disable_log_stats=True, **settings)
        if not windows:
            tokens = llm.get_tokenizer().encode(text)
            if len(tokens) < args.windows * WINDOW:
                raise SystemExit(f"the text has {len(tokens) // WINDOW} windows; lower --windows")
            windows = [tokens[index * WINDOW :][:WINDOW] for index in range(args.windows)]
        perplexity, divergences = quality(llm, windows, truths)
        base, error = base or perplexity, float(divergences.std()) / len(divergences) ** 0.5
        own_bytes = sum(weight.num_bytes for weight in stored_weights(llm.engine.local.plan.weights))
        num_bytes = gguf_bytes(Path(model)) if model in args.gguf else own_bytes
        print(row(name, num_bytes, perplexity, base, float(divergences.mean()), error), flush=True)
        if not args.rounds:
            llm.close()
    if args.llama_perplexity:
        program, base_file = args.llama_perplexity
        print(*peer_rows(program, base_file, args.gguf, text, args.windows, folder), sep="\n", flush=True)
    if args.rounds:
        print_speeds(llms, args.rounds)


def print_speeds(llms: dict[str, LLM], rounds: int) -> None:
    """The models take turns, so that a change in the machine's speed reaches all alike."""
    speeds: dict[tuple[str, str], list[float]] = {(name, workload): [] for name in llms for workload in WORKLOADS}
    for seed in range(rounds):
        for workload in WORKLOADS:
            for name, llm in llms.items():
                speeds[name, workload].append(tokens_per_second(llm, workload, seed))
    print(f"\n{'tokens/s':32}" + "".join(f"{name:>9}" for name in WORKLOADS))
    for name in llms:
        print(f"{name:32}" + "".join(f"{sorted(speeds[name, one])[rounds // 2]:9.0f}" for one in WORKLOADS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
