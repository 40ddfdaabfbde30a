"""Every code block of the manual runs, unless `catalog.py` says why it cannot."""

import re

import pytest

from tests.manual.catalog import (
    BLOCKS,
    FRAGMENTS,
    TESTED_ELSEWHERE,
    entry_for,
    left_to_run,
    names,
)
from tests.manual.pages import ROOT, Block
from tests.manual.scenes import SCENES
from tests.manual.stage import Scene, perform


def needs_more_programs(block):
    """`tests/polyglot/check_grpcurl.py` runs these, so that `make test` needs neither program."""
    return bool(re.search(r"\b(grpcurl|jq) ", block.code))


def run_in(folder, block, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        perform(block, entry_for(block, SCENES) or Scene(), capsys)


@pytest.mark.parametrize("block", [b for b in left_to_run() if not needs_more_programs(b)], ids=str)
def test_the_block_runs(block, tmp_path, capsys):
    run_in(tmp_path, block, capsys)


@pytest.mark.parametrize(
    ("language", "code", "error"),
    [
        ("sh", "false | true\ntrue\n", AssertionError),
        ("python", "session.no_such_method()\n", AttributeError),
        ("ruby", "puts 1\n", AssertionError),
    ],
)
def test_a_new_block_that_does_not_run_fails(language, code, error, tmp_path, capsys):
    with pytest.raises(error):
        run_in(tmp_path, Block("docs/new.md", language, code), capsys)


def test_every_entry_names_a_block():
    keys = [*FRAGMENTS, *TESTED_ELSEWHERE, *SCENES]
    assert [key for key in keys if not any(names(key, block) for block in BLOCKS)] == []


def test_each_test_that_is_said_to_run_a_page_reads_it():
    for (page, _, _), file in TESTED_ELSEWHERE.items():
        assert page.removeprefix("docs/") in (ROOT / "tests" / file).read_text(), (page, file)
