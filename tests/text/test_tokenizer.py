"""Token ids and chat templates, against transformers'."""

from unittest.mock import Mock

import pytest

from fuseplane.errors import CheckpointError, RequestError, SettingsError
from fuseplane.loading.files import open_model
from fuseplane.text.tokenizer import load_tokenizer
from support.models import copy_model, edit_json
from support.requests import complete, greedy, tokens
from support.tokenizer import BOS, TOKEN_IDS

TEXTS = ["the cat", " the  cat\n", "é🙂 12345", "<s>it</s> ran <|end|>to<|im_end|> it"]
QUESTION = [{"role": "user", "content": "the cat"}]
CONVERSATION = [{"role": "system", "content": "é <b>"}, *QUESTION, {"role": "assistant", "content": "it sat "}]
TOOLS = [{"type": "function", "function": {"name": "é<f>", "parameters": {"b": 1, "a": 2}}}]
RICH_TEMPLATE = """{% for message in messages %}
  {% if loop.index > 2 %}{% break %}{% endif %}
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
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    folder = copy_model(tiny_llama, tmp_path / "model", tokenizer_config={"chat_template": named})
    assert [make_llm(folder).chat(QUESTION, tools=tools)[0].prompt for tools in (None, TOOLS)] == ["plain", "tools"]
    (folder / "chat_template.jinja").write_text("file")
    assert make_llm(folder).chat(QUESTION)[0].prompt == "file"
    (tmp_path / "own.jinja").write_text("setting")
    llm = make_llm(folder, chat_template=tmp_path / "own.jinja")
    assert [llm.chat(QUESTION, chat_template=given)[0].prompt for given in (None, "call")] == ["setting", "call"]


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
