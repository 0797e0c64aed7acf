"""The manual against the code: quoted source, the flags of every command, and links."""

import argparse
import functools
import re
import runpy
import shlex
import sys

import pytest
import tyro
from doc_pages import PAGES, list_code_blocks, list_commands
from job_runner import ROOT

from runtime import config, launcher, processes


class Parsed(BaseException):
    """Ends a command once its flags are parsed."""


def test_code_that_the_tutorial_quotes_is_in_the_source():
    paths = [*ROOT.glob("*.py"), *ROOT.glob("examples/*.py")]
    source = "".join(path.read_text() for path in paths)
    blocks = list_code_blocks(ROOT / "docs/tutorial.md", "python")
    assert len(blocks) >= 7
    assert [block for block in blocks if block not in source] == []


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_flags_of_every_command_are_parsed(monkeypatch, tmp_path):
    cli, parse_args = tyro.cli, argparse.ArgumentParser.parse_args

    def parse_with_tyro(target, **options):
        do_nothing = functools.wraps(target)(lambda *arguments, **keywords: None)
        cli(target if isinstance(target, type) else do_nothing, **options)
        raise Parsed

    def parse_with_argparse(*arguments):
        parse_args(*arguments)
        raise Parsed

    monkeypatch.setattr(tyro, "cli", parse_with_tyro)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_with_argparse)
    monkeypatch.setattr(launcher, "run_job", lambda *loops: config.parse_flags())
    monkeypatch.setattr(processes, "restart_with_cpu_settings", lambda: None)
    monkeypatch.chdir(tmp_path)
    commands = sorted({command for page in PAGES for command in list_commands(page)})
    rejected_commands = []
    for command in commands:
        monkeypatch.setattr(sys, "argv", list(command))
        with pytest.raises((Parsed, SystemExit)) as raised:
            runpy.run_module(command[0], run_name="__main__")
        if raised.type is SystemExit and raised.value.code:
            rejected_commands.append(shlex.join(command))
    assert len(commands) > 50 and rejected_commands == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_point_to_existing_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path
