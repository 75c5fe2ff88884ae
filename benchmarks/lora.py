"""Throughput with many LoRA adapters in one batch, against the same model with LoRA off."""

import argparse
import random
import time
from collections import defaultdict
from pathlib import Path

from race import SMALL_MODEL

from fuseplane import LLM, LoRARequest, SamplingParams, TokensPrompt


def write_adapters(model: str, folders: list[Path], rank: int) -> None:
    """Random ones, on every projection of every layer."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    adapted = get_peft_model(
        AutoModelForCausalLM.from_pretrained(model), LoraConfig(r=rank, target_modules="all-linear")
    )
    for folder in folders:
        for name, parameter in adapted.named_parameters():
            if ".lora_" in name:
                torch.nn.init.normal_(parameter, std=0.02)
        adapted.save_pretrained(str(folder), save_embedding_layers=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the adapters are written, unless they are there")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--quantization")
    for name, default in {"adapters": 8, "rank": 16, "batch": 32, "input": 64, "output": 64, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    folders = [args.folder / f"rank-{args.rank}-{index}" for index in range(args.adapters)]
    if not all(folder.exists() for folder in folders):
        write_adapters(args.model, folders, args.rank)
    common = {"quantization": args.quantization, "kv_cache_memory_bytes": "512M", "disable_log_stats": True}
    base = LLM(args.model, **common)
    adapted = LLM(args.model, enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank, **common)
    requests = [LoRARequest(folder.name, 1, folder) for folder in folders]
    for llm, chosen in ((base, None), (adapted, requests)):  # which also loads the adapters
        llm.generate(["Hello"] * len(requests), SamplingParams(max_tokens=2), lora_request=chosen, use_tqdm=False)

    params, rng = SamplingParams(temperature=0, max_tokens=args.output, ignore_eos=True), random.Random(0)
    print(f"{'base tokens/s':>14}{'with LoRA':>11}{'share':>8}{'prefill':>9}{'decode':>8}")
    for _ in range(args.rounds):
        for index in range(args.batch):
            prompt = TokensPrompt(prompt_token_ids=rng.choices(range(100, 10_000), k=args.input))
            for llm, request in ((base, None), (adapted, requests[index % len(requests)])):
                inputs = llm.engine.inputs
                llm.engine.add(inputs.make_request(prompt, params, lora=inputs.lora_for(request)))
        seconds = defaultdict[tuple[LLM, bool], float](float)
        while base.engine.has_work:  # step by step in turn, so that the machine's noise falls on both
            for llm in (base, adapted):
                before, begin = llm.get_stats().first_tokens, time.perf_counter()
                llm.engine.step()
                seconds[llm, llm.get_stats().first_tokens > before] += time.perf_counter() - begin
        assert not adapted.engine.has_work
        plain, ours = (args.batch * args.output / (seconds[llm, True] + seconds[llm, False]) for llm in (base, adapted))
        prefill, decode = (seconds[base, has_prompts] / seconds[adapted, has_prompts] for has_prompts in (True, False))
        print(f"{plain:14.1f}{ours:11.1f}{ours / plain:8.1%}{prefill:9.1%}{decode:8.1%}", flush=True)


if __name__ == "__main__":
    main()
