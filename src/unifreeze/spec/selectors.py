"""The parser of selectors."""

import json
import re
import warnings

from unifreeze.spec.scanner import Scanner
from unifreeze.spec.syntax import (
    WORD,
    Bound,
    Choice,
    Deep,
    Index,
    Item,
    Name,
    Positions,
    Regex,
    Role,
    Selector,
    Slice,
    Step,
)

MAX_DEPTH = 32
"""How deep braces, and roles that use other roles, may nest."""

MAX_STEPS = 256
"""How many segments one selector may have, and how many names one segment may stand for."""

_QUOTED = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*'""")
_REGEX_START = re.compile(r"""re(?=["'])""", re.IGNORECASE)
_BARE_QUOTE = re.compile(r'(\\.)|"')
_SEPARATOR = re.compile(r"/~(?=/)/|/~|[./]")
_BOUND = re.compile(r"-?[0-9]{1,18}")
ROLE_NAME = re.compile(r"\w+", re.ASCII)


def parse_selectors(scanner: Scanner) -> tuple[Selector, ...]:
    """A comma list, which may go on in the next line after a comma."""
    scanner.skip()
    selectors = [_selector(scanner)]
    while scanner.take(","):
        scanner.skip(lines=True)
        selectors.append(_selector(scanner))
    return tuple(selectors)


def parse_quoted(scanner: Scanner) -> str:
    start = scanner.at
    quoted = _quoted(scanner)
    if quoted[0] == "'":
        return quoted[1:-1]
    try:
        return json.loads(quoted, strict=False)
    except ValueError:
        raise scanner.error("bad escape in quotes", start, r"Write a backslash as \\.") from None


def _quoted(scanner: Scanner) -> str:
    quoted = scanner.match(_QUOTED)
    if quoted is None:
        raise scanner.error("this quote is never closed", scanner.at)
    return quoted


def _selector(scanner: Scanner) -> Selector:
    start = scanner.at
    steps = (_regex(scanner, start),) if scanner.match(_REGEX_START) else _steps(scanner, 0)
    optional = scanner.take("?")
    selector = Selector(steps, optional, span=scanner.since(start))
    if optional and (scanner.next in (".", "/", "[") or WORD.match(scanner.next)):
        raise scanner.error(
            "'?' can only end a selector",
            scanner.at - 1,
            "It makes the whole selector optional. For any text in a name, write '*'.",
        )
    scanner.skip()
    return selector


def _regex(scanner: Scanner, start: int) -> Regex:
    pattern = _BARE_QUOTE.sub(lambda found: found.group(1) or r"\"", _quoted(scanner)[1:-1])
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        raise scanner.error(f"bad regular expression: {error}", start) from None
    return Regex(pattern, span=scanner.since(start))


def _steps(scanner: Scanner, depth: int) -> tuple[Step, ...]:
    start = scanner.at
    steps: list[Step] = [] if scanner.next == "[" else [_segment(scanner, depth)]
    while len(steps) <= MAX_STEPS:
        if scanner.next == "[":
            if steps and isinstance(steps[-1], Deep):
                raise scanner.error("'**' has no members to count", scanner.at)
            steps.append(_index(scanner))
        elif scanner.match(_SEPARATOR):
            steps.append(_segment(scanner, depth))
        else:
            return tuple(steps)
    raise scanner.error(f"a selector has at most {MAX_STEPS} segments", start)


def _segment(scanner: Scanner, depth: int) -> Step:
    start = scanner.at
    if scanner.next in ('"', "'"):
        return Name(parse_quoted(scanner), exact=True, span=scanner.since(start))
    if scanner.take("@"):
        name = scanner.match(ROLE_NAME)
        if name is None:
            raise scanner.expected("the name of a role after '@'")
        return Role(name.lower(), span=scanner.since(start))
    pieces: list[Step] = []
    while piece := _piece(scanner, depth):
        pieces.append(piece)
    if not pieces:
        raise scanner.expected("a selector", 'Put a name with odd characters in "quotes".')
    return pieces[0] if len(pieces) == 1 else _spell_out(scanner, pieces, start)


def _piece(scanner: Scanner, depth: int) -> Step | None:
    start = scanner.at
    if scanner.next == "{":
        return _choice(scanner, depth + 1)
    word = scanner.match(WORD)
    if word is None:
        return None
    if word == "**":
        return Deep(span=scanner.since(start))
    if "**" in word:
        raise scanner.error(
            "'**' must be a whole segment", start, "Write '**.name' for a name at any depth."
        )
    return Name(word, span=scanner.since(start))


def _choice(scanner: Scanner, depth: int) -> Choice:
    start = scanner.at
    if depth > MAX_DEPTH:
        raise scanner.error(f"braces nest at most {MAX_DEPTH} deep", start)
    options = []
    while scanner.take("," if options else "{"):
        scanner.skip(lines=True)
        options.append(_steps(scanner, depth))
        scanner.skip(lines=True)
    if not scanner.take("}"):
        raise scanner.expected("',' or '}'")
    return Choice(tuple(options), span=scanner.since(start))


def _spell_out(scanner: Scanner, pieces: list[Step], start: int) -> Choice:
    """`{q,v}_proj` as `{q_proj,v_proj}`."""
    names = [""]
    for piece in pieces:
        options = piece.options if isinstance(piece, Choice) else ((piece,),)
        words = [step.text for step, *rest in options if _is_word(step) and not rest]  # pyright: ignore[reportAttributeAccessIssue]
        if len(words) != len(options):
            raise scanner.error("braces inside a name can hold only plain words", start)
        if len(names) * len(words) > MAX_STEPS or scanner.at - start > 4 * MAX_STEPS:
            raise scanner.error("these braces spell out too many names", start)
        names = [(name + word).replace("**", "*") for name in names for word in words]
    span = scanner.since(start)
    return Choice(tuple((Name(name, span=span),) for name in names), span=span)


def _is_word(step: Step) -> bool:
    return isinstance(step, Name) and not step.exact


def _index(scanner: Scanner) -> Index:
    start = scanner.at
    items = []
    while scanner.take("," if items else "["):
        items.append(_item(scanner))
    if not scanner.take("]"):
        hint = "A range is a Python slice, such as [0:4]." if scanner.next in ("-", ".") else ""
        raise scanner.expected("']'", hint)
    return Index(tuple(items), span=scanner.since(start))


def _item(scanner: Scanner) -> Item:
    start = scanner.at
    first = _bound(scanner)
    if first is None and scanner.take("["):
        return _positions(scanner)
    if not scanner.take(":"):
        if first is None:
            raise scanner.expected("a number or a slice")
        return first
    stop = _bound(scanner)
    step = _bound(scanner) if scanner.take(":") else None
    if step is not None and step.count == 0:
        raise scanner.error("a slice's step cannot be 0", start)
    return Slice(first, stop, 1 if step is None else int(str(step)))


def _positions(scanner: Scanner) -> Positions:
    """The rest of a list, as Python prints one. It may be empty, and may go over several lines."""
    bounds = []
    scanner.skip(lines=True)
    while (bound := _bound(scanner)) is not None:
        bounds.append(bound)
        scanner.skip(lines=True)
        if not scanner.take(","):
            break
        scanner.skip(lines=True)
    if not scanner.take("]"):
        raise scanner.expected(
            "the rest of a list of positions",
            "A list has whole numbers with commas between them, as in weight[[2, 9, 17]]. To "
            "write an array of ids into a spec, use ids.tolist().",
        )
    scanner.skip()
    return Positions(tuple(bounds))


def _bound(scanner: Scanner) -> Bound | None:
    scanner.skip()
    text = scanner.match(_BOUND)
    scanner.skip()
    return None if text is None else Bound(abs(int(text)), text.startswith("-"))
