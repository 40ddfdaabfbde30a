"""How search and `recall` compare words, in any script and with no knowledge of the language."""

import unicodedata

import regex

_MARK = r"[\p{M}\uff9e\uff9f]"
# Normalising sorts each run of marks in quadratic time. Unicode's own stream-safe limit is 30.
_EXCESS_MARKS = regex.compile(rf"({_MARK}{{30}}){_MARK}+")
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\p{Emoji_Modifier}\u0640]+")
# Writers often omit accents, the vowel marks of Arabic, Hebrew and Syriac, and the Indic nukta.
# Other marks, such as the vowels of Devanagari and Thai, are part of a word's spelling.
_OPTIONAL_MARKS = regex.compile(
    r"[[\p{Mn}&&[\p{Inherited}\p{Arabic}\p{Hebrew}\p{Syriac}\p{ccc=7}]]--[\p{ccc=8}\p{ccc=1}]]+",
    regex.V1,
)
_OTHER_DIGIT = regex.compile(r"[\d--[0-9]]", regex.V1)
# Unicode does not decompose these, but people type one for the other.
_VARIANTS = {
    **dict(zip("ıøłđħ", "ioldh", strict=True)),
    **dict(zip("ٱىیکةۀ", "اييكهه", strict=True)),
    **dict(zip("ךםןףץ", "כמנפצ", strict=True)),
    **dict.fromkeys("\u2018\u2019\u02bb\u02bc\u05f3", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u05f4", '"'),
    **dict.fromkeys("\u2010\u05be", "-"),
    "æ": "ae",
    "œ": "oe",
}
_VARIANT = regex.compile(f"[{''.join(_VARIANTS)}]")

_UNSPACED = r"[[\p{Ideographic}\p{scx=Hiragana}\p{scx=Katakana}\p{Line_Break=SA}]&&\w]"
_WORD = regex.compile(rf"{_UNSPACED}+|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+|\p{{So}}", regex.V1)
_IS_UNSPACED = regex.compile(_UNSPACED, regex.V1)
_LETTERS = regex.compile(r"[\p{L}\p{M}]+")
_HANGUL = regex.compile(r"\p{Hangul}+")
_KOREAN_PARTICLES = tuple("은는이가을를에의도로와과")
# Arabic and Hebrew join articles and prepositions to the front of a word.
_JOINED_IN_FRONT = regex.compile("[وف]?(?:[بك]?ال|لل)(?=...)|[وبل](?=....)|[והבכלמש]{1,2}(?=...)")
_JOINS_IN_FRONT = regex.compile(r"[\p{Arabic}\p{Hebrew}]")


def folded(text: str) -> str:
    """The same for the same text: letter cases, Unicode forms and kinds of space come out alike."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _EXCESS_MARKS.sub(r"\1", text))
    return " ".join(text.casefold().split())


def loose(text: str) -> str:
    """Like `folded`, and also without what a writer may leave out or type in another way."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", _EXCESS_MARKS.sub(r"\1", _INVISIBLE.sub("", text)))
        text = _OPTIONAL_MARKS.sub("", text).casefold()
        text = _VARIANT.sub(lambda found: _VARIANTS[found[0]], text)
        text = _OTHER_DIGIT.sub(lambda found: str(unicodedata.digit(found[0], found[0])), text)
        text = unicodedata.normalize("NFC", text)
    return " ".join(text.lower().split())


def words(text: str) -> list[str]:
    """An emoji counts as a word, and so does a whole run of a script that has no spaces."""
    return _WORD.findall(text)


def is_unspaced(word: str) -> bool:
    return bool(_IS_UNSPACED.match(word))


def is_korean(word: str) -> bool:
    return bool(_HANGUL.fullmatch(word))


def may_begin_inside(stem: str) -> bool:
    """Whether a stem can have more letters of its word in front of it."""
    return bool(_JOINS_IN_FRONT.match(stem)) or is_unspaced(stem)


def stem(word: str) -> str:
    """The part of a loose word that its other forms are likely to share. An id stays whole."""
    if not _LETTERS.fullmatch(word) or is_unspaced(word):
        return word
    if is_korean(word):
        if len(word) == 2 and word.endswith(_KOREAN_PARTICLES):
            return word[0]
        return word[: max(2, len(word) - 2)]
    if front := _JOINED_IN_FRONT.match(word):
        word = word[front.end() :]
    return word[: max(3 if len(word) <= 4 else 4, len(word) * 3 // 5)]
