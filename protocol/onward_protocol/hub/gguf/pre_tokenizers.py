"""How each byte-level BPE vocabulary cuts text into words. A GGUF file has only a name for it."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that those before it left."""
    ignores_merges: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges would give."""
    adds_bos: bool = False
    """Unless the file says."""


_CONTRACTION = "(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS = r"\p{P}$+<=>^~|"
_TRIPLE = "[0-9]{3}"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"  # noqa: RUF001
_HAN_OR_HANGUL = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_WORD = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d"
    r"\ua790-\ua7fa\uab30-\uab68\x{10570}-\x{105bc}\x{16e40}-\x{1df1e}]]+"
)
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_V3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)


def _like_gpt4(number: str, letter: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letter}]+"
    return rf"{_CONTRACTION}|{word}|{number}| ?[^\s{letter}\p{{N}}]+{after_signs}|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    """llama.cpp tells the cases apart only in ASCII."""
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GROUPS = {
    "default": PreTokenizer((f"[{_SIGNS}]+", _GPT2, r"\p{N}+", _TRIPLE)),
    "falcon": PreTokenizer((f"[{_SIGNS}`]+", _GPT2, _TRIPLE)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-code": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2)
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_like_gpt4(_DIGITS),), True, True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_like_gpt4(_DIGITS),)),
    "glm4 glm5": PreTokenizer((_like_gpt4(_DIGITS),), True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open": PreTokenizer(
        (_like_gpt4(_DIGIT),)
    ),
    "qwen35": PreTokenizer((_like_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "minicpm5": PreTokenizer((_DIGITS, _like_gpt4(r"\p{N}+")), True),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_by_case(_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_OR_HANGUL, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_WORD, _DEEPSEEK_SIGNS, r"\s+\z", _HAN_OR_HANGUL, r"\p{N}+")
    ),
    "deepseek-v3 hunyuan-dense": PreTokenizer(
        (_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)
    ),
    "seed-coder": PreTokenizer((_like_gpt4(_DIGIT, after_signs=""),)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
}
PRE_TOKENIZERS = {name: rules for names, rules in _GROUPS.items() for name in names.split()}
