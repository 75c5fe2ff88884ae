"""Texts per second in float32, beside sentence-transformers, ONNX Runtime and OpenVINO, from texts to vectors.

It needs the packages sentence-transformers, onnxruntime, onnx and openvino.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import openvino
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import CrossEncoder, SentenceTransformer

from fuseplane import LLM

MODEL, ONNX_COPY = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
COMPARED = (MODEL, "intfloat/e5-small-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CALL: dict[str, Any] = {"truncate_prompt_tokens": -1, "use_tqdm": False}
Embed = Callable[[list[str]], Any]


def mixed_texts(count: int) -> list[str]:
    """Passages of Python's manual, with a median of 30 words: queries, sentences and paragraphs."""
    words, rng = [word for word in " ".join(topics.values()).split() if word.isalpha()], random.Random(0)
    spans = ((rng.randrange(len(words) - 1000), 1 + int(rng.lognormvariate(np.log(30), 1))) for _ in range(count))
    return [" ".join(words[start : start + length]) for start, length in spans]


def ours(llm: LLM, texts: list[str]) -> Any:
    return torch.stack([output.outputs.data for output in llm.embed(texts, **CALL)]).numpy()


def in_batches(run: Callable[[dict[str, Any]], Any], tokenizer: Any, batch_size: int, texts: list[str]) -> Any:
    """Sorted by their numbers of tokens, which leaves the least padding."""
    ids = [one.ids for one in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([-len(one) for one in ids])
    vectors: dict[int, Any] = {}
    for start in range(0, len(texts), batch_size):
        batch = order[start : start + batch_size]
        mask = np.arange(len(ids[batch[0]])) < np.array([[len(ids[index])] for index in batch])
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = [token for index in batch for token in ids[index]]
        hidden = run({"input_ids": tokens, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * tokens})[0]
        vectors.update(zip(batch, (mask[:, None].astype(np.float32) @ hidden)[:, 0], strict=True))
    return np.stack([vectors[index] for index in range(len(texts))])


def contestants(llm: LLM, batch_sizes: list[int]) -> dict[str, Embed]:
    theirs, path = SentenceTransformer(MODEL, device="cpu"), hf_hub_download(ONNX_COPY, "onnx/model.onnx")
    tokenizer = type(theirs.tokenizer.backend_tokenizer).from_str(theirs.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(theirs.max_seq_length)
    threads, options = torch.get_num_threads(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    fused = optimize_model(path, "bert", opt_level=0).model.SerializeToString()
    session = onnxruntime.InferenceSession(fused, options)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    runs = {
        "ONNX Runtime": partial(session.run, None),
        "OpenVINO": openvino.Core().compile_model(path, "CPU", settings),
    }
    found: dict[str, Embed] = {"Fuseplane": partial(ours, llm)}
    for size in batch_sizes:
        found[f"sentence-transformers, {size}"] = partial(theirs.encode, batch_size=size)
        found |= {f"{name}, {size}": partial(in_batches, run, tokenizer, size) for name, run in runs.items()}
    return found


def least_cosine(first: Any, second: Any) -> float:
    return float(torch.cosine_similarity(torch.tensor(first).double(), torch.tensor(second).double()).min())


def race(texts: list[str], batch_sizes: list[int], rounds: int) -> None:
    llm = LLM(MODEL, dtype="float32", disable_log_stats=True)
    engines = contestants(llm, batch_sizes)
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    vectors = {name: embed(texts[:8]) for name, embed in engines.items()}
    before = llm.get_stats().prompt_tokens
    for _ in range(rounds):  # in turn, so that the machine's noise falls on all
        for name, embed in engines.items():
            begin = time.perf_counter()
            vectors[name] = embed(texts)
            seconds[name].append(time.perf_counter() - begin)
    print(f"{len(texts)} texts, {(llm.get_stats().prompt_tokens - before) // rounds} tokens")
    print(f"{'engine, batch size':28}{'texts/s':>9}{'Fuseplane over it':>19}{'least cosine':>14}")
    for name, times in seconds.items():
        ratio, cosine = median(times) / median(seconds["Fuseplane"]), least_cosine(vectors[name], vectors["Fuseplane"])
        print(f"{name:28}{len(texts) / median(times):9.1f}{ratio:19.2f}{cosine:14.7f}")


def compare(texts: list[str]) -> None:
    for name in COMPARED:
        with LLM(name, dtype="float32") as llm:
            together, alone = ours(llm, texts), np.concatenate([ours(llm, [text]) for text in texts])
        expected = SentenceTransformer(name, device="cpu").encode(texts)
        print(f"{name}: least cosine {least_cosine(together, expected):.9f}, ", end="")
        print(f"largest error {abs(together - expected).max():.1e}, same bits alone: {(together == alone).all()}")
    scores = [output.outputs.score for output in LLM(RERANKER, dtype="float32").score(texts[::-1], texts, **CALL)]
    expected = CrossEncoder(RERANKER, device="cpu").predict(list(zip(texts[::-1], texts, strict=True)))
    print(f"{RERANKER}: largest error {abs(expected - scores).max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=400)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 8], help="of the other engines")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--compare", action="store_true", help="compare four models' results instead, untimed")
    args = parser.parse_args()
    texts = mixed_texts(args.texts)
    if args.compare:
        compare([*texts, "", "  Grüße aus 東京! 🙂\n", " ".join(texts)])
    else:
        race(texts, args.batch_sizes, args.rounds)


if __name__ == "__main__":
    main()
