"""How each byte-level vocabulary divides text into words. A GGUF file gives only the name of its rule."""
# ruff: noqa: RUF001

from typing import NamedTuple


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # each divides the pieces of the one before
    takes_whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # where the file does not say
    composes: bool = False  # text is first normalised to NFC


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED = (
    "A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚḀ-ἕἘ-Ἕἠ-ὅὈ-Ὅ"
    "ὐ-ὗὙὛὝὟ-ώᾀ-ᾴᾶ-ᾼιῂ-ῄῆ-ῌῐ-ΐῖ-Ίῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤΩℨK-ℭℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮ"
    "ⳲⳳꙀ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ𐐀-𐑏𐒰-𐓓𐓘-𐓻𐲀-𐲲𐳀-𐳲𑢠-𑣟𞤀-𞥃"
)


def _by_letters(digits: str, letters: str = r"\p{L}", ending: str = r"[\r\n]*") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+{ending}|{_SPACES}"


def _by_case(digits: str, suffix: str = f"{_CONTRACTION}?", unless: str = "", ending: str = r"[\r\n/]*") -> str:
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{unless}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+{ending}|{_SPACES}"


_LLAMA3 = (_by_letters(_THREE_DIGITS),)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_DEEPSEEK2 = (r"[\r\n]", rf"\s?[{_CASED}]+", r"\s?[!-/:-~！-／：-～‘-‟　-。]+", r"\s+$", _CJK, r"\p{N}+")
_RULES = {
    "gpt-2 phi-2 olmo mpt exaone4 granite-docling mellum": Rule((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Rule((_ONE_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2 midm-2.0": Rule(_LLAMA3, takes_whole_words=True, adds_bos=True),
    "glm4 glm5": Rule(_LLAMA3, takes_whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": Rule(_LLAMA3),
    "qwen2 deepseek-r1-qwen": Rule((_by_letters(_ONE_DIGIT),), composes=True),
    "stablelm2 hunyuan solar-open megrez kormo": Rule((_by_letters(_ONE_DIGIT),)),
    "qwen35": Rule((_by_letters(_ONE_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "seed-coder": Rule((_by_letters(_ONE_DIGIT, ending=""),)),
    "tekken pixtral": Rule((_by_case(_ONE_DIGIT, suffix=""),), takes_whole_words=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2": Rule((_by_case(_THREE_DIGITS),)),
    "kimi-k2": Rule((r"\p{Han}+|" + _by_case(_THREE_DIGITS, unless=r"&&[^\p{Han}]", ending=r"[\r\n]*"),)),
    "deepseek-v3 joyai-llm": Rule(_DEEPSEEK3),
    "deepseek-llm": Rule(_DEEPSEEK2),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _ONE_DIGIT)),
    "minicpm5": Rule((_THREE_DIGITS, _by_letters(r"\p{N}+")), takes_whole_words=True),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
