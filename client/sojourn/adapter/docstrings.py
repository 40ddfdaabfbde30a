"""Takes what a docstring says of each parameter, in Google's, NumPy's or Sphinx's style."""

import re
from collections.abc import Container

_TITLE = r"(?:(?:keyword |other )?(?:args|arguments|parameters|params))"
_HEADING = re.compile(rf"^( *){_TITLE}(?::|\n *(-{{3,}})) *\n", re.IGNORECASE | re.MULTILINE)
_GOOGLE_ENTRY = re.compile(r"(?:- )?\*{0,2}(\w+) *(?:\(.*?\))? *(?::|-+ )(.*)", re.DOTALL)
_NUMPY_ENTRY = re.compile(r"\*{0,2}(\w+) *(?::[^\n]*)?\n(.*)", re.DOTALL)
_SPHINX_ENTRY = re.compile(
    r"^( *):(param|parameter|arg|keyword|type) (?:[^:\n]* )?\W*(\w+):(.*(?:\n\1 +\S.*)*)\n?",
    re.MULTILINE,
)


def split(doc: str, names: Container[str]) -> tuple[str, dict[str, str]]:
    """Returns the docstring without its entries for these names, and the text of each entry."""
    notes: dict[str, str] = {}

    def take(entry: re.Match[str]) -> str:
        if entry[3] not in names:
            return entry[0]
        if entry[2] != "type":
            notes[entry[3]] = entry[4]
        return ""

    doc = _SPHINX_ENTRY.sub(take, doc)
    for heading in reversed(list(_HEADING.finditer(doc))):
        entries, rest = _entries(doc[heading.end() :], len(heading[1]), bool(heading[2]))
        kept = ""
        for entry in entries:
            found = (_NUMPY_ENTRY if heading[2] else _GOOGLE_ENTRY).match(entry.lstrip())
            if found and found[1] in names:
                notes[found[1]] = found[2]
            else:
                kept += entry
        doc = doc[: heading.start()] + (heading[0] + kept if kept else "") + rest
    return doc.strip(), {name: " ".join(note.split()) for name, note in notes.items()}


def _entries(text: str, margin: int, underlined: bool) -> tuple[list[str], str]:
    """Cuts a section into entries, each with the lines indented under it, and returns the rest."""
    lines = text.splitlines(keepends=True)
    entries: list[str] = []
    level = None
    for index, line in enumerate(lines):
        indent = len(line) - len(line.lstrip())
        if not line.strip() or (level is not None and indent > level):
            entries[-1:] = ["".join(entries[-1:]) + line]
            continue
        level = indent if level is None else level
        next_is_rule = "".join(lines[index + 1 : index + 2]).strip().startswith("---")
        if indent < max(level, margin) or (underlined and next_is_rule):
            return entries, "".join(lines[index:])
        entries.append(line)
    return entries, ""
