"""Finding one text among bytes, however each of its characters is escaped. No I/O.

Escapes nest, as in JSON within JSON or an entity within a URL. So the mark that begins one may
itself be escaped.
"""

import re
from functools import cache, cached_property, lru_cache
from html.entities import html5

# The most that one character is taken to swell to.
ESCAPE_BYTES = 48
ESCAPE_ALPHABET = rb"\%&#;{}+" + bytes(byte for byte in range(128) if chr(byte).isalnum())

_MARKS = "\\%&"
_BACKSLASH = r"(?:\\(?:u005c)?|%(?:25){0,2}5c){1,8}"
_PERCENT = r"(?:%|\\{1,4}u0025)(?:25){0,3}"
_SEMICOLON = r"(?:;|%(?:25)?3b)"
_AMPERSAND = rf"(?:&|\\{{1,4}}u0026|%(?:25)?26)(?:amp{_SEMICOLON}){{0,2}}"
_LETTERS = {"\b": "b", "\t": "t", "\n": "n", "\f": "f", "\r": "r"}
_UNFINISHED = rf"(?:[\\%&][\w\\%&#;{{]{{0,{ESCAPE_BYTES}}}+)?\Z"
_is_unfinished = re.compile(_UNFINISHED.encode()).match

# Few encoders escape a letter or a digit. Each pattern starts with fixed bytes, which is quick.
_HEX = rb"(?:3\d|[46][1-9a-f]|[57][\da])"
_NUMBER = rb"(?:x0*%b|0*(?:4[89]|5[0-7]|6[5-9]|[7-9]\d|1[0-2]\d))" % _HEX
_AFTER_LETTER = rb"\{?0*(?:%b|25|5c)" % _HEX
_AFTER_BACKSLASH = rb"(?:[ux]%b|[01][0-7][0-7])" % _AFTER_LETTER
_ESCAPED_ALPHANUMERIC = [
    (start, re.compile(re.escape(start) + b"(?i:%b)" % rest).search)
    for start, rest in (
        *((b"\\" + letter, _AFTER_LETTER) for letter in (b"u", b"U", b"x")),
        *((b"\\" + digit, b"[0-7][0-7]") for digit in (b"0", b"1")),
        (b"%", rb"(?:25)*(?:%b|5c%b|23%b|u00)" % (_HEX, _AFTER_BACKSLASH, _NUMBER)),
        (b"#", _NUMBER + b"[;%]"),
    )
]
_ONE_ESCAPE = re.compile(
    rb"((?:\\(?i:x[0-7][\da-f]|u(?:0000)?00[0-7][\da-f]|u\{0{0,4}[0-7][\da-f]\}|[01][0-7][0-7])"
    rb"|%[0-7][\dA-Fa-f]|&(?i:amp|#0{0,5}(?:\d\d|1[0-2]\d)|#x0{0,4}[0-7][\da-f]);))"
)
_MAX_DEPTH = 6
# A pattern for all of a long token would take seconds to compile.
_HEAD_CHARACTERS = 12


def unescaped(data: bytes) -> bytes:
    """With one layer of escapes after another undone. Nothing if no letter or digit is escaped.

    A text can only occur in `data` if its `anchor` is in `data` or in this.
    """
    if not any(start[0] in data and search(data) for start, search in _ESCAPED_ALPHANUMERIC):
        return b""
    layers = []
    for _ in range(_MAX_DEPTH):
        for backslashes in (b"\\" * 8, b"\\" * 4, b"\\" * 2, b"\\" * 2, b"\\" * 2):
            data = data.replace(backslashes, b"\\")
        parts = _ONE_ESCAPE.split(data)
        if len(parts) == 1:
            break
        parts[1::2] = map(_meaning, parts[1::2])
        layers.append(data := b"".join(parts))
    return b"\n".join(layers)


@lru_cache(maxsize=1024)
def _meaning(escape: bytes) -> bytes:
    escape = escape.lower()
    if escape == b"&amp;":
        return b"&"
    base = 16 if re.search(rb"[%xu]", escape) else 10 if escape.startswith(b"&") else 8
    return bytes([int(escape.strip(b"\\%&#xu{};"), base)])


class Sought:
    def __init__(self, text: str) -> None:
        self._text, self.plain = text, _utf8(text)
        self.anchor = max(re.split(rb"[^0-9A-Za-z]", self.plain), key=len)

    def find(self, data: bytes, start: int, more: bool) -> tuple[list[tuple[int, int]], int]:
        """Its spans from `start` on, and where one begins that `more` bytes could complete."""
        spans: list[tuple[int, int]] = []
        while head := self._head.search(data, start):
            end = self._end(data, head.start(), more)
            if end is None:
                start = head.end()
            elif end > len(data):
                return spans, head.start()
            else:
                spans.append((head.start(), end))
                start = end
        return spans, len(data)

    @cached_property
    def _head(self) -> re.Pattern[bytes]:
        """It takes one byte and looks on from behind it, since `re` skips quickly to a set."""
        head = "".join(
            f"(?:{_literal(each)}|(?=[\\\\%&+]){_escaped(each)}|{_UNFINISHED})"
            if each.isascii()
            else f"(?:{_literal(each)}|{_escaped(each)}|.{{0,{ESCAPE_BYTES}}}\\Z)"
            for each in self._text[:_HEAD_CHARACTERS]
        )
        return re.compile(f"[\\x{self.plain[0]:02x}\\\\%&](?<=(?={head}).)".encode(), re.DOTALL)

    def _end(self, data: bytes, start: int, more: bool) -> int | None:
        """Past the end of `data` where that is too short to tell."""
        if data.startswith(self.plain, start):
            return start + len(self.plain)
        places = {start}  # several, since a `%` of the text may stand for itself or begin `%25`
        for character in self._text:
            plain, ends = _utf8(character), set[int]()
            for place in places:
                if data.startswith(plain, place):
                    ends.add(place + len(plain))
                    if character not in _MARKS:
                        continue
                elif more and len(data) - place < len(plain) and plain.startswith(data[place:]):
                    return len(data) + 1
                found = _ends(character, data, place)
                if more and (not found or character in _MARKS) and _is_unfinished(data, place):
                    return len(data) + 1
                ends.update(found)
            if not (places := ends):
                return None
        return max(places)


def _ends(character: str, data: bytes, start: int) -> list[int]:
    """Of each escape for it there. One for a mark can begin a longer one, as `%25` does `%2525`."""
    pattern = _pattern(character)
    if not (found := pattern.match(data, start)):
        return []
    if character not in _MARKS:
        return [found.end()]
    ends = range(start + 1, min(len(data), start + ESCAPE_BYTES) + 1)
    return [end for end in ends if pattern.fullmatch(data, start, end)]


@cache
def _pattern(character: str) -> re.Pattern[bytes]:
    return re.compile(_escaped(character).encode())


@cache
def _escaped(character: str) -> str:
    point, utf8 = ord(character), _utf8(character)
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    backslashed = [
        _BACKSLASH.join(f"u{unit}" for unit in units),
        _BACKSLASH.join(f"(?:x{byte:02x}|{byte:03o})" for byte in utf8),
        rf"u{point:08x}|u\{{0{{0,4}}{point:x}\}}",
    ]
    entities = [f"(?:#|%(?:25)?23)(?:0{{0,5}}{point}|x0{{0,4}}{point:x})"]
    others = ["".join(f"{_PERCENT}{byte:02x}" for byte in utf8)]
    if 127 < point < 256:  # as Latin-1
        backslashed.append(f"x{point:02x}")
        others += [f"{_PERCENT}{point:02x}", f"\\x{point:02x}"]
    if not (character.isascii() and character.isalnum()):
        backslashed.append(_LETTERS.get(character, _literal(character)))
        entities += [name[:-1] for name, it in html5.items() if it == character and ";" in name]
    if character == " ":
        others += [r"\+", _escaped("+")]
    if character == "\\":
        others.append(_BACKSLASH)
    others.append(f"{_AMPERSAND}(?:{'|'.join(entities)}){_SEMICOLON}")
    # JSON within a URL or a page escapes a quote or a slash twice over.
    lead = f"(?:{_BACKSLASH})?" if character in "\"'/" else ""
    return f"(?i:{_BACKSLASH}(?:{'|'.join(backslashed)})|{lead}(?:{'|'.join(others)}))"


def _literal(character: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in _utf8(character))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
