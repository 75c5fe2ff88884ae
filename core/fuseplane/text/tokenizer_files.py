"""From a model's files to the tokenizer that transformers makes of them.

That is often not the one in `tokenizer.json`: a tokenizer class takes the vocabulary from there, and the rules from its
own code. Importing transformers takes longer than loading a small model, so what it makes is kept in the cache folder.
"""

import codecs
import json
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any, NamedTuple

from fuseplane.config.base import cache_folder
from fuseplane.errors import CheckpointError, brief
from fuseplane.loading.folder import ModelFiles

_CLASS_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")  # of config.json
# Every file that can decide a prompt's tokens, with what it holds. Batch outputs store a digest of them in this order.
FILES = {
    "tokenizer.json": "definition",
    "tokenizer_config.json": "config",
    **dict.fromkeys(("special_tokens_map.json", "added_tokens.json"), "added tokens"),
    **dict.fromkeys(("tokenizer.model", "tiktoken.model", "vocab.json", "vocab.txt", "merges.txt"), "vocabulary"),
    **dict.fromkeys(("chat_template.jinja", "chat_template.json"), "template"),
    "tekken.json": "vocabulary",
    "additional_chat_templates/tool_use.jinja": "template",
}
_METHODS = ("__call__", "encode", "_encode_plus", "decode", "_decode")
_REMEDY = "name one with the tokenizer setting, or set skip_tokenizer_init"


class Loaded(NamedTuple):
    inner: Any  # of the tokenizers library if it is native, and otherwise of transformers
    is_native: bool
    special_tokens: dict[str, str]


def load(files: ModelFiles, config: dict[str, Any], trust_remote_code: bool) -> Loaded:
    """`config` is `tokenizer_config.json`."""
    if files.container and (contained := files.container.tokenizer()):
        return Loaded(contained, True, {name: token for name, token in config.items() if name.endswith("_token")})
    has_own_code = bool(config.get("auto_map"))
    path = None if has_own_code and trust_remote_code else files.find("tokenizer.json")
    if path and (loaded := _from_json(path, files, config)):
        return loaded
    if has_own_code and not trust_remote_code:
        raise CheckpointError(
            f"{files.name}'s tokenizer is code that comes with the checkpoint; read it, then set trust_remote_code"
        )
    if not (config or path or any(files.find(name) for name, kind in FILES.items() if kind == "vocabulary")):
        raise CheckpointError(f"{files.name} has no tokenizer; {_REMEDY}")
    return _unwrapped(_from_any_files(files, trust_remote_code))


def _from_json(path: Path, files: ModelFiles, config: dict[str, Any]) -> Loaded | None:
    """None if the tokenizer's class needs other files."""
    import tokenizers

    contents = _inputs(path, files, config)
    name = "" if Path(files.name).is_absolute() else files.name  # transformers knows some checkpoints by name
    digests = {filename: sha256(content).hexdigest() for filename, content in contents.items()}
    key = json.dumps([version("transformers"), tokenizers.__version__, name, digests])
    cached = cache_folder() / "tokenizers" / f"{sha256(key.encode()).hexdigest()[:32]}.jsonl"
    with suppress(Exception):  # it is absent or damaged; the library raises nothing narrower
        special_tokens, _, definition = cached.read_bytes().partition(b"\n")
        return Loaded(tokenizers.Tokenizer.from_buffer(definition), True, json.loads(special_tokens))
    try:
        loaded = _unwrapped(_from_copies(contents, name, names_class=bool(config.get("tokenizer_class"))))
    except Exception:
        try:
            tokenizers.Tokenizer.from_buffer(contents[path.name])
        except Exception as error:
            raise CheckpointError(f"{path} is damaged ({brief(error)}); download it again") from None
        return None
    if loaded.is_native:
        _store(cached, f"{json.dumps(loaded.special_tokens)}\n{loaded.inner.to_str()}")
    return loaded


def _inputs(path: Path, files: ModelFiles, config: dict[str, Any]) -> dict[str, bytes]:
    """All that decides the tokenizer, by file name, in plain UTF-8."""
    model = files.read_json("config.json") or {}
    objects: dict[str, Any] = {
        "config.json": {key: model[key] for key in _CLASS_KEYS if key in model},
        "tokenizer_config.json": {key: one for key, one in config.items() if key not in ("auto_map", "chat_template")},
    }
    if "added_tokens_decoder" not in config:
        objects |= {name: files.read_json(name) for name, kind in FILES.items() if kind == "added tokens"}
    contents = {name: json.dumps(content).encode() for name, content in objects.items() if content}
    return contents | {path.name: path.read_bytes().removeprefix(codecs.BOM_UTF8)}


def _from_copies(contents: dict[str, bytes], name: str, names_class: bool) -> Any:
    """transformers then reads nothing that the cache's key leaves out, and asks the hub nothing."""
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    with TemporaryDirectory() as folder:
        for filename, content in contents.items():
            Path(folder, filename).write_bytes(content)
        config = PreTrainedConfig(**json.loads(contents.get("config.json", "{}")))
        # The model's own config class takes seconds to import, and matters only if no tokenizer class is named.
        with suppress(ValueError, OSError):  # as in AutoTokenizer, for a model type that transformers lacks
            config = config if names_class else AutoConfig.from_pretrained(folder)
        config.name_or_path = name
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _from_any_files(files: ModelFiles, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import is_protobuf_available, is_sentencepiece_available

    try:
        made = AutoTokenizer.from_pretrained(files.name, trust_remote_code=trust_remote_code, **files.hub_arguments)
    except Exception as error:
        # transformers takes a SentencePiece model that it cannot read for another format, and blames that.
        if files.find("tokenizer.model") and not (is_sentencepiece_available() and is_protobuf_available()):
            raise CheckpointError(
                f"{files.name} has a SentencePiece tokenizer; run `pip install sentencepiece protobuf`"
            ) from None
        raise CheckpointError(f"{files.name} has no tokenizer that loads ({brief(error)}); {_REMEDY}") from None
    if len(made) <= len(made.added_tokens_decoder) + 1:  # what a class makes when it finds no vocabulary
        raise CheckpointError(f"{files.name} has no tokenizer; {_REMEDY}")
    return made


def _unwrapped(made: Any) -> Loaded:
    """Most classes only build a tokenizer of the tokenizers library, and leave all the work to it."""
    from transformers import PreTrainedTokenizerFast

    is_native = all(getattr(type(made), name, None) is getattr(PreTrainedTokenizerFast, name) for name in _METHODS)
    if not is_native or made.split_special_tokens:
        return Loaded(made, False, made.special_tokens_map)
    made.backend_tokenizer.no_truncation()
    made.backend_tokenizer.no_padding()
    return Loaded(made.backend_tokenizer, True, made.special_tokens_map)


def _store(path: Path, text: str) -> None:
    with suppress(OSError):  # the next start is then as slow as this one
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(text.encode())
        Path(partial.name).replace(path)
