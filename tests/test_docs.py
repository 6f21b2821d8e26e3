"""What the manual names exists, and what exists is in the manual."""

import ast
import inspect
import re
import shlex
from importlib import import_module
from itertools import pairwise

import click
import pytest

import perdure
from perdure.cli.app import perdure as command_line
from tests.support.manual import PAGES, ROOT, blocks, code_spans, tokens

each_page = pytest.mark.parametrize("page", sorted(PAGES))


def links(path):
    """Each link within the repository, as its file and its anchor."""
    for token in tokens(path):
        target = token.attrGet("href") or token.attrGet("src")
        if target and "://" not in target:
            file, _, anchor = target.partition("#")
            yield (path.parent / file).resolve() if file else path, anchor


def anchors(path):
    headings = [text for start, text in pairwise(tokens(path)) if start.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", h.content.lower()).replace(" ", "-") for h in headings}


@each_page
def test_links_and_their_anchors_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(PAGES[page])
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {file for file, _ in links(PAGES["README.md"])}
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} - linked == set()


@each_page
def test_python_examples_compile_and_use_real_names_and_options(page):
    receivers = {"perdure": perdure, "ctx": perdure.WorkflowContext, "client": perdure.Client}

    def resolve(node):
        match node:
            case ast.Name(name) if name in perdure.__all__:
                return getattr(perdure, name)
            case ast.Attribute(ast.Name(receiver), name) if receiver in receivers:
                return getattr(receivers[receiver], name)

    for source in blocks(page, "python"):
        compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("perdure"):
                assert all(hasattr(import_module(node.module), name.name) for name in node.names)
            if isinstance(node, ast.Call) and (called := resolve(node.func)):
                inspect.signature(called).bind_partial(**{k.arg: 0 for k in node.keywords if k.arg})


def options_of(command):
    parameters = command.get_params(click.Context(command))
    options = [option for option in parameters if isinstance(option, click.Option)]
    return {name: option for option in options for name in (*option.opts, *option.secondary_opts)}


@each_page
def test_commands_use_real_verbs_and_options(page):
    shown = "".join(blocks(page, "sh", "console")).splitlines() + code_spans(page)
    for line in filter(re.compile(r"(\$ )?perdure ").match, shown):
        command, words = command_line, iter(shlex.split(line.removeprefix("$ "), comments=True)[1:])
        for word in words:
            if word.startswith("--"):
                assert word in options_of(command), line
                if not options_of(command)[word].is_flag:
                    next(words, None)
            elif isinstance(command, click.Group):
                assert word in command.commands, line
                command = command.commands[word]


def verbs(group=command_line):
    for command in group.commands.values():
        yield command
        if isinstance(command, click.Group):
            yield from verbs(command)


def names_on(*pages):
    return {
        word for page in pages for code in code_spans(page) for word in re.findall(r"[\w-]+", code)
    }


def test_every_verb_and_option_is_in_the_reference():
    known = names_on("cli.md")
    assert {verb.name for verb in verbs()} - known == set()
    options = [option for verb in verbs() for option in options_of(verb).values()]
    assert [o.opts for o in options if not o.hidden and known.isdisjoint(o.opts)] == []


def test_every_export_and_every_call_of_a_client_or_worker_is_in_the_reference():
    members = [*dir(perdure.Client), *dir(perdure.SyncClient), *dir(perdure.Worker)]
    public = {name for name in [*perdure.__all__, *members] if not name.startswith("_")}
    options = inspect.signature(perdure.Worker).parameters
    headings = {"RetryPolicy", "WorkflowContext", "ActivityContext"}
    assert {*public, *options} - names_on("python.md") - headings == set()


def test_every_setting_is_in_the_manual():
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    assert set(re.findall(r'"(PERDURE_[A-Z_]+)"', source)) - names_on(*PAGES) == set()
