"""Text as it is released, a token at a time."""

import random

import pytest

from fuseplane.loading.files import open_model
from fuseplane.text.stream import TextStream
from fuseplane.text.tokenizer import load_tokenizer
from support.requests import greedy
from support.tokenizer import BOS, TOKEN_IDS, byte_ids

TEXTS = ["the cat sat", "  two  spaces ,and . n't", "naïve 日本語 🙂👩‍👩‍👧", "a\n\n b\tc\r\n", "\ufffd is a character"]


@pytest.fixture(scope="module")
def pieces(tiny_llama):
    return load_tokenizer(open_model(str(tiny_llama)))


@pytest.fixture(scope="module", params=["tiny_llama", "smollm2"])
def tokenizer(request):
    return load_tokenizer(open_model(str(request.getfixturevalue(request.param))))


def stream(tokenizer, prompt_ids, stops=()):
    return TextStream(tokenizer, prompt_ids, stops, keep_stop=False, skip_special=True)


def decoded(tokenizer, prompt_ids, token_ids):
    text = stream(tokenizer, prompt_ids)
    for token in token_ids:
        text.push(token)
    text.close()
    return text.text


@pytest.mark.parametrize("text", TEXTS)
def test_each_character_is_released_once_and_whole(tokenizer, text):
    ids = tokenizer.encode(f"it\n{text}")
    start = len(tokenizer.encode("it"))
    released = stream(tokenizer, ids[:start])
    for token in ids[start:]:
        released.push(token)
        assert f"\n{text}".startswith(released.text)
    assert released.text == f"\n{text}"


@pytest.mark.parametrize("prompt", [[BOS], [BOS, TOKEN_IDS["▁the"]], [BOS, *byte_ids(b"\n")], [BOS, TOKEN_IDS["a"], 7]])
@pytest.mark.parametrize(
    "output", [["▁cat", "▁sat"], ["a", "▁"], ["▁", "▁", "▁on"], ["<|user|>", "▁it"], ["<0x20>", "a"]]
)
def test_prompt_plus_output_is_their_joint_decoding(pieces, prompt, output):
    ids = [TOKEN_IDS[piece] for piece in output]
    assert pieces.decode(prompt, True) + decoded(pieces, prompt, ids) == pieces.decode(prompt + ids, True)


def test_any_byte_level_tokens_decode_as_the_tokenizer_does(smollm2):
    tokenizer, rng = load_tokenizer(open_model(smollm2)), random.Random(0)
    for ids in (range(49152), *(rng.choices(range(300), k=30) for _ in range(100))):
        assert decoded(tokenizer, [100], ids) == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("data", [b"\xff\xfea", b"\xe2\x82a\xe2\x82\xac", b"a\xf0\x9f\x99", b"\xed\xa0\x80"])
def test_bytes_that_are_not_utf8_spoil_only_themselves(pieces, data):
    assert decoded(pieces, [TOKEN_IDS["a"]], byte_ids(data)) == data.decode(errors="replace")


def test_an_endless_run_of_bad_bytes_is_not_hoarded(pieces):
    text = stream(pieces, [TOKEN_IDS["a"]], stops=["never"])
    for count in range(2000):
        text.push(*byte_ids(b"\xe2"))
        assert len(text.pieces) == count


def test_only_what_could_begin_a_stop_string_is_held_back(pieces):
    rng = random.Random(0)
    for _ in range(1000):
        stops = ["".join(rng.choices("abé", k=rng.choice([2, 3, 4, 40]))) for _ in range(rng.randint(1, 3))]
        text, so_far = stream(pieces, [TOKEN_IDS["a"]], stops), ""
        for character in rng.choices("abé", k=12):
            so_far += character
            *_, stop = (text.push(token) for token in byte_ids(character.encode()))
            if ending := [one for one in stops if so_far.endswith(one)]:
                assert stop == max(ending, key=len)
                so_far = so_far.removesuffix(stop)
                break
            safe = next(cut for cut in range(len(so_far) + 1) if any(one.startswith(so_far[cut:]) for one in stops))
            assert (stop, text.text) == (None, so_far[:safe])
        text.close()
        assert text.text == so_far


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_character_that_the_prompt_begins_is_completed(pieces, cut):
    ids = byte_ids("é🙂".encode())
    prompt, rest = [TOKEN_IDS["a"], *ids[: 2 + cut]], ids[2 + cut :]
    assert decoded(pieces, prompt, [*rest, TOKEN_IDS["▁cat"]]) == "🙂 cat"
    assert decoded(pieces, prompt, [TOKEN_IDS["▁cat"]]) == " cat"


def test_a_reply_is_decoded_as_a_text_of_its_own_and_a_continuation_is_not(llm):
    params = greedy(2, logit_bias={TOKEN_IDS["▁cat"]: 100})
    chat = [{"role": "user", "content": "it"}, {"role": "assistant", "content": "the"}]
    assert llm.chat(chat[:1], params)[0].outputs[0].text == "cat cat"
    (output,) = llm.chat(chat, params, continue_final_message=True, add_generation_prompt=False)
    assert output.outputs[0].text == " cat cat"
