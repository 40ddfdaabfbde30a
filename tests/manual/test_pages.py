"""What holds for every page: its configs load, its code compiles, and its links lead somewhere."""

import ast
import os
import re
import tomllib

import msgspec.inspect
import pytest

from sojourn_server.config import Config, load
from tests.manual.pages import PAGES, ROOT, blocks, prose_of, text_of

READMES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("examples/*/README.md"))


def with_blocks(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)])


@with_blocks("toml")
def test_each_config_loads(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "toml"):
        for name in re.findall(r'^instructions_file = "(.+)"', block, re.MULTILINE):
            (tmp_path / name).write_text("Be brief.")
        load(tomllib.loads(block))


@with_blocks("python")
def test_each_python_sample_compiles(page):
    for block in blocks(page, "python"):
        compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = os.path.normpath((ROOT / page).parent / path) if path else page
    return (ROOT / target).exists() and (not anchor or anchor in anchors_of(target))


def links_of(page):
    return re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose_of(page))


@pytest.mark.parametrize("page", PAGES + READMES)
def test_each_link_leads_somewhere(page):
    assert [link for link in links_of(page) if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {"README.md"} - set(links_of("README.md")) == set()


def keys_of(kind):
    """The keys of a config section, and of all the sections inside it."""
    match kind:
        case msgspec.inspect.StructType():
            return {key for field in kind.fields for key in (field.name, *keys_of(field.type))}
        case msgspec.inspect.UnionType():
            return {key for member in kind.types for key in keys_of(member)}
        case msgspec.inspect.DictType():
            return keys_of(kind.value_type)
    return set()


def test_every_config_key_is_in_the_manual():
    shown = [code for page in PAGES for code in re.findall(r"`([^`\n]+)`", text_of(page))]
    shown += [re.sub("#.*", "", block) for page in PAGES for block in blocks(page, "toml")]
    # No file can set these two.
    keys = keys_of(msgspec.inspect.type_info(Config)) - {"folder", "hosted_tools"}
    assert keys - set(re.findall(r"\w+", " ".join(shown))) == set()
