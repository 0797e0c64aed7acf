"""Read code blocks and commands from the manual."""

import re
import shlex

from job_runner import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def list_commands(page, include_inline=True):
    """Return the module and arguments of each command in a code block, or inline with a flag."""
    lines = "\n".join(list_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    if include_inline:
        lines += re.findall(r"`(python [^`]* --[^`]*)`", page.read_text())
    commands = []
    for line in lines:
        if match := re.search(r"\bpython (?:-m ([\w.]+)|([\w/]+)\.py)(.*)", line, re.S):
            module = match[1] or match[2].replace("/", ".")
            if (ROOT / f"{module.replace('.', '/')}.py").exists():
                commands.append((module, *shlex.split(match[3], comments=True)))
    return commands
