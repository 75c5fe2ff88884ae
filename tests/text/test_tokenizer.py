"""Token ids and chat templates, against transformers'."""

import codecs
import subprocess
import sys
from unittest.mock import Mock

import pytest

from fuseplane.errors import CheckpointError, RequestError, SettingsError
from fuseplane.loading.files import open_model
from fuseplane.text.tokenizer import load_tokenizer
from support.models import copy_model, edit_json
from support.requests import complete, greedy, tokens
from support.tokenizer import BOS, TOKEN_IDS

TEXTS = ["the cat", " the  cat\n", "é🙂 12345", "a  1\n\n2", "<s>it</s> ran <|end|>to<|im_end|> it"]
QUESTION = [{"role": "user", "content": "the cat"}]
CONVERSATION = [{"role": "system", "content": "é <b>"}, *QUESTION, {"role": "assistant", "content": "it sat "}]
TOOLS = [{"type": "function", "function": {"name": "é<f>", "parameters": {"b": 1, "a": 2}}}]
RICH_TEMPLATE = """{% for message in messages %}
  {% if loop.index > 3 %}{% break %}{% endif %}
  {% generation %}{{ message | tojson }}{% endgeneration %}
{% endfor %}
{{ tools | tojson(indent=1) }}{{ eos_token }}{{ mood }}{{ strftime_now('%Y') | length }}
"""


def both(model):
    from transformers import AutoTokenizer

    return load_tokenizer(open_model(str(model))), AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module", params=["tiny_llama", "smollm2"])
def pair(request):
    return both(request.getfixturevalue(request.param))


def test_ids_equal_transformers(pair):
    ours, theirs = pair
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert (ours.eos_token_id, ours.eos_token) == (theirs.eos_token_id, theirs.eos_token)


@pytest.mark.parametrize(
    "config", [{"add_bos_token": False}, {"add_eos_token": True}, {"model_max_length": 2}], ids=str
)
def test_the_tokenizers_config_counts_as_it_does_in_transformers(tiny_llama, tmp_path, config):
    ours, theirs = both(copy_model(tiny_llama, tmp_path / "model", tokenizer_config=config))
    assert ours.encode("the cat sat") == theirs.encode("the cat sat")


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        {"tokenizer_class": "GemmaTokenizer"},
        {"tokenizer_class": "CodeLlamaTokenizer"},
        {"tokenizer_class": "ByT5Tokenizer"},
        {"additional_special_tokens": ["12"], "pad_token": "cat", "image_token": "ran"},
        {"split_special_tokens": True},
    ],
    ids=str,
)
def test_a_tokenizers_class_has_the_last_word(tiny_llama, tmp_path, config):
    folder = copy_model(tiny_llama, tmp_path / "model", tokenizer_config=config)
    for _ in ("made", "from the cache"):
        ours, theirs = both(folder)
        assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
        assert ours.special_tokens == theirs.special_tokens_map and ours.eos_token_id == theirs.eos_token_id
        chat = [{"role": "user", "content": "it <a>"}]
        assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat, return_dict=False)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "phi3", "gemma2", "gpt2", "mistral", "unknown"])
@pytest.mark.parametrize("kind", ["LlamaTokenizer", None])
def test_the_models_type_may_choose_the_class(tiny_llama, tmp_path, model_type, kind):
    folder = copy_model(tiny_llama, tmp_path / "model", tokenizer_config={"tokenizer_class": kind})
    (folder / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    ours, theirs = both(folder)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


def test_the_cache_follows_the_files_and_may_be_damaged_or_read_only(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEPLANE_CACHE_DIR", str(tmp_path / "cache"))
    folder = copy_model(tiny_llama, tmp_path / "model")

    def ids():
        return load_tokenizer(open_model(str(folder))).encode("the cat")

    expected = ids()
    (kept,) = (tmp_path / "cache/tokenizers").iterdir()
    kept.write_bytes(kept.read_bytes()[:500])
    assert ids() == expected
    edit_json(folder / "tokenizer_config.json", pad_token="cat")
    assert ids() == both(folder)[1].encode("the cat") != expected
    monkeypatch.setenv("FUSEPLANE_CACHE_DIR", str(kept))
    assert ids()[-1] == len(TOKEN_IDS)


def test_files_with_a_byte_order_mark(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEPLANE_CACHE_DIR", str(tmp_path / "cache"))
    folder = copy_model(tiny_llama, tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert load_tokenizer(open_model(str(folder))).encode("the cat") == both(tiny_llama)[1].encode("the cat")


def test_a_second_start_chats_without_importing_all_of_transformers(tiny_llama):
    expected = load_tokenizer(open_model(str(tiny_llama))).apply_chat_template(QUESTION)
    script = (
        "import sys; from fuseplane.loading.files import open_model; from fuseplane.text import tokenizer;"
        f"ids = tokenizer.load_tokenizer(open_model({str(tiny_llama)!r})).apply_chat_template({QUESTION});"
        "print(ids, 'transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == f"{expected} False"


@pytest.mark.parametrize("unit", ["the cat ", "a", " ", "日"])
def test_a_prompt_far_too_long_is_refused_before_it_is_tokenised_whole(tiny_llama, monkeypatch, unit):
    tokenizer = load_tokenizer(open_model(str(tiny_llama)))
    monkeypatch.setattr(tokenizer, "_encode", spy := Mock(wraps=tokenizer._encode))
    with pytest.raises(RequestError, match="maximum context length of 512"):
        tokenizer.encode(unit * 500_000, limit=512)
    with pytest.raises(RequestError, match="maximum context length of 512"):
        tokenizer.encode_chat([{"role": "user", "content": unit * 500_000 + "."}], {}, limit=512)
    assert sum(len(call.args[0]) for call in spy.call_args_list) < 200_000


@pytest.mark.parametrize(
    ("token", "text"),
    [
        ({"content": "<a>", "rstrip": True}, "<a>" + " " * 200_000),
        ({"content": "<a>", "lstrip": True}, "\n" * 200_000 + "<a>"),
        ({"content": "x y" * 700}, "x y" * 700 * 100),
    ],
    ids=["rstrip", "lstrip", "long token"],
)
def test_a_long_text_of_few_tokens_is_not_refused(tiny_llama, tmp_path, token, text):
    config = {"added_tokens_decoder": {len(TOKEN_IDS): token}}
    tokenizer = load_tokenizer(open_model(str(copy_model(tiny_llama, tmp_path / "model", tokenizer_config=config))))
    expected = tokenizer.encode(text)
    assert len(expected) < 200 and tokenizer.encode(text, limit=len(expected)) == expected


def test_tokens_that_only_the_config_adds(make_llm, tiny_llama, tmp_path):
    count = len(TOKEN_IDS)
    added = {count + 1: {"content": "<b>", "special": True}, count: {"content": "<a>", "rstrip": True}}
    ours, theirs = both(copy_model(tiny_llama, tmp_path / "model", tokenizer_config={"added_tokens_decoder": added}))
    assert ours.encode("<a> <b>") == theirs.encode("<a> <b>") == [BOS, count, count + 1]
    assert ours.special_ids & added.keys() == {count + 1}
    with pytest.raises(CheckpointError, match="added_tokens_decoder"):
        make_llm(copy_model(tiny_llama, tmp_path / "bad", tokenizer_config={"added_tokens_decoder": {"9": None}}))


def test_a_tokenizer_in_the_older_files_loads_through_transformers(tmp_path):
    edit_json(tmp_path / "vocab.json", **{"a": 0, "b": 1, "Ġ": 2, "Ġb": 3, "<|endoftext|>": 4})
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    (tmp_path / "merges.txt").write_text("#version: 0.2\nĠ b\n", encoding="utf-8")
    tokenizer = load_tokenizer(open_model(str(tmp_path)))
    assert (tokenizer.encode("a b"), tokenizer.token_bytes(3), tokenizer.eos_token_id) == ([0, 3], b" b", 4)


def test_a_sentencepiece_model_names_the_packages_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.utils.is_protobuf_available", lambda: False)
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", Mock(side_effect=ValueError("needs tiktoken")))
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(CheckpointError, match="pip install sentencepiece protobuf"):
        load_tokenizer(open_model(str(tmp_path)))


@pytest.mark.parametrize("conversation", [CONVERSATION, [CONVERSATION, CONVERSATION[1:]]], ids=["one", "several"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {"chat_template": RICH_TEMPLATE, "tools": TOOLS, "mood": "glad"},
    ],
    ids=lambda options: ",".join(options),
)
def test_templates_render_as_in_transformers(pair, conversation, options):
    ours, theirs = pair
    for tokenize in (False, True):
        expected = theirs.apply_chat_template(conversation, tokenize=tokenize, return_dict=False, **options)
        assert ours.apply_chat_template(conversation, tokenize=tokenize, **options) == expected


def test_there_is_one_bos_by_every_way_in(llm, tiny_llama):
    _, theirs = both(tiny_llama)
    expected = theirs.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert expected.count(BOS) == 1
    as_parts = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    outputs = [*llm.chat(QUESTION), *llm.chat([QUESTION, as_parts]), *llm.generate(tokens(expected))]
    assert [output.prompt_token_ids for output in outputs] == [expected] * 4
    assert llm.generate("the cat")[0].prompt_token_ids == theirs.encode("the cat")


def test_a_template_comes_from_the_call_then_the_setting_then_the_model(make_llm, tiny_llama, tmp_path):
    def template(word):
        return word + "{{ '.' if tools }}{{ messages[0].content }}"

    def word(llm, **options):
        return llm.chat(QUESTION, **options)[0].prompt.removesuffix("the cat")

    named = [{"name": "default", "template": template("plain")}, {"name": "tool_use", "template": template("tools")}]
    folder = copy_model(tiny_llama, tmp_path / "model", tokenizer_config={"chat_template": named})
    llm = make_llm(folder)
    assert [word(llm), word(llm, tools=TOOLS), word(llm, chat_template="tool_use")] == ["plain", "tools.", "tools"]
    (folder / "chat_template.jinja").write_text(template("file"))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(template("other"))
    llm = make_llm(folder)
    assert [word(llm), word(llm, tools=TOOLS)] == ["file", "other."]
    (tmp_path / "own.jinja").write_text(template("setting"))
    llm = make_llm(folder, chat_template=tmp_path / "own.jinja")
    assert [word(llm), word(llm, chat_template=template("call"))] == ["setting", "call"]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "no messages"),
        ("the cat", {}, "no messages"),
        ([{"content": "the"}], {}, "no role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "other than text"),
        ([{"role": "user", "content": "\ud800"}], {}, "surrogate"),
        (QUESTION, {"continue_final_message": True}, "add_generation_prompt"),
        (QUESTION, {"chat_template": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
        (QUESTION, {"chat_template": "{% if %}"}, "template failed"),
        (QUESTION, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
    ],
)
def test_bad_conversations_are_refused(llm, messages, options, cause):
    with pytest.raises(RequestError, match=cause):
        llm.chat(messages, **options)


@pytest.mark.parametrize("stored", [None, [], ["{{ 1 }}"], [{"name": "other", "template": "x"}], 5], ids=str)
def test_chat_without_a_usable_template_names_the_flag(make_llm, tiny_llama, tmp_path, stored):
    llm = make_llm(copy_model(tiny_llama, tmp_path / "model", tokenizer_config={"chat_template": stored}))
    with pytest.raises(RequestError, match="--chat-template"):
        llm.chat(QUESTION)


@pytest.mark.parametrize(("setting", "cause"), [("missing.jinja", "check the path"), ("{% if %}", "not valid Jinja")])
def test_a_bad_template_setting_is_refused_at_the_start(make_llm, setting, cause):
    with pytest.raises(SettingsError, match=cause):
        make_llm(chat_template=setting)


def test_a_model_without_a_tokenizer(make_llm, llm, tiny_llama, tmp_path):
    folder = copy_model(tiny_llama, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match="skip_tokenizer_init"):
        make_llm(folder)
    expected = complete(llm, "the cat", greedy())
    assert complete(make_llm(folder, tokenizer=tiny_llama), "the cat", greedy()) == expected
    bare = make_llm(folder, skip_tokenizer_init=True)
    output = complete(bare, tokens(llm.get_tokenizer().encode("the cat")), greedy())
    assert (output.token_ids, output.text) == (expected.token_ids, "")
    for prompt, params in (("the cat", greedy()), (tokens([9]), greedy(stop="a"))):
        with pytest.raises(RequestError, match="needs a tokenizer"):
            bare.generate(prompt, params)
