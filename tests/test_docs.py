"""The manual's examples run, page by page, on the scripted server, and its links resolve."""

import csv
import itertools
import json
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import dspy
import pytest
from markdown_it import MarkdownIt
from typer.main import get_command
from typer.testing import CliRunner

import thinktwice as tt
from tests.helpers import ROOT, reply_with_correct_answer
from thinktwice.backends import loading
from thinktwice.cli import app
from thinktwice.cli.exit_status import ExitStatus

MANUAL_PAGES = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", *MANUAL_PAGES]
TUTORIAL = ROOT / "docs/tutorial.md"
DATA_LANGUAGES = {"csv", "json", "jsonl", "sql", "text", "toml", "yaml"}
LOCAL_ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):\d+")
refunded_orders = itertools.repeat(7)
VALID_QUERIES = [
    "SELECT name FROM fruits ORDER BY price LIMIT 1",
    "SELECT name FROM fruits WHERE price = (SELECT min(price) FROM fruits);",
    "SELECT name AS cheapest FROM fruits ORDER BY price ASC LIMIT 1",
]
sampled_queries = itertools.cycle([*["SELECT fruit FROM fruits"] * 2, *VALID_QUERIES])


def reply_with_agent_step(request):
    call = {"name": "refund", "args": {"order": next(refunded_orders)}}
    if "done already" in request.text:  # like a small model, it first repeats its call
        call = {"name": "submit", "args": {"outcome": "Refunded."}}
    return json.dumps({"next_thought": "Go on.", "tool_calls": {"tool_calls": [call]}})


def reply_with_query(request):
    """Give an invalid query in two of five samples, and equivalent queries in the others."""
    if request.text.endswith("Final sql:"):
        return re.findall(r"\n```sql.*?```", request.text, re.DOTALL)[-1]
    return f" Sort by price.\n```sql\n{next(sampled_queries)}\n```"


def find_ticket_label(request):
    """Return the label of the request's ticket in the page's CSV files, or None."""
    for path in Path().glob("*tickets.csv"):
        for ticket, *labels in list(csv.reader(path.read_text("utf-8").splitlines()))[1:]:
            if labels and ticket in request.question:
                return labels[0]
    return None


def reply_to_example(request):
    if "Rate the summary" in request.text:
        return '{"explanation": "Faithful.", "accuracy": 5, "fluency": 4}'
    if "cheapest fruit" in request.text:
        return reply_with_query(request)
    if '"order"' in request.question:
        return '{"order": {"item": "pears", "count": 18}}'
    if "billing" in request.text:
        label = find_ticket_label(request) or "billing"
        return label if request.text.endswith(' is "') else f" The answer is {label}."
    if "refund" in request.text:
        return reply_with_agent_step(request)
    if "return request" in request.text:
        return f" The answer is {'refuse' if 'food' in request.question else 'accept'}."
    return " The answer is yes." if "coin" in request.text else reply_with_correct_answer(request)


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def list_blocks(page):
    """Yield the language, the fence token and whether it is marked `not run`, for each block."""
    for previous, token in itertools.pairwise(parse_page(page)):
        if token.type == "fence":
            is_skipped = re.fullmatch(r"<!-- not run: .+ -->\n", previous.content) is not None
            yield token.info.partition(" ")[0], token, is_skipped


def split_commands(script):
    """Yield the arguments of each command. A quoted argument may span several lines."""
    for command in re.findall(r"""(?:#.*|'[^']*'|"[^"]*"|.)+""", script.replace("\\\n", "")):
        if arguments := shlex.split(command, comments=True):
            yield arguments


def write_data_files():
    """Write the files that the examples read without defining them."""
    questions = "".join(f"What is {index} plus {18 - index}?,18\n" for index in range(8))
    Path("questions.csv").write_text(f"question,answer\n{questions}")
    for name, orders in {"tickets.csv": range(40), "other-tickets.csv": range(40, 44)}.items():
        rows = "".join(
            f"Order {order} was charged twice.,billing\nOrder {order} is late.,shipping\n"
            for order in orders
        )
        Path(name).write_text(f"ticket,queue\n{rows}")
    bookings = ({"question": f"How many guests in booking {n}?", "answer": 18} for n in range(12))
    Path("bookings.jsonl").write_text("\n".join(map(json.dumps, bookings)))


@contextmanager
def run_endpoint(arguments, server):
    """Run `thinktwice serve` on a free loopback port, and yield its `host:port`."""
    command = [sys.executable, "-c", "from thinktwice.cli import main; main()", *arguments]
    command += ["--host", "127.0.0.1", "--port", "0"]
    command += ["--model", "hosted_vllm/local", "--api-base", server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = LOCAL_ADDRESS.search(process.stdout.readline())
            assert address, f"thinktwice {shlex.join(arguments)} did not start"
            yield address[0]
        finally:
            process.kill()


def run_curl(arguments, endpoint_address):
    assert endpoint_address, "curl needs an earlier `thinktwice serve` on the page"
    command, url_count = LOCAL_ADDRESS.subn(endpoint_address, shlex.join(arguments))
    assert url_count, f"curl must call localhost:PORT: {command}"
    options = ["--fail-with-body", "--no-progress-meter", "--noproxy", "*", "--max-time", "120"]
    subprocess.run(["curl", *options, *shlex.split(command)], check=True)


def run_cli(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code in (ExitStatus.SUCCESS, ExitStatus.AWAITING_REVIEW), result.output


@pytest.fixture
def run_page(server, tmp_path, monkeypatch):
    """Return a function that runs a page's blocks, with every model name on `server`."""
    resolve_settings = loading._resolve_settings

    def redirect_model(name, overrides):
        overrides |= {"api_base": server.url, "api_key_env": None}
        overrides["price"] = overrides["price"] or {"input": 0.1, "output": 0.4}
        return resolve_settings(f"hosted_vllm/{name.rpartition('/')[2]}", overrides)

    def run_blocks(page):
        namespace, endpoint_address = {"__name__": "__main__"}, None
        for language, block, is_skipped in list_blocks(page):
            if file_name := re.search(r'title="(.+)"', block.info):
                Path(file_name[1]).write_text(block.content, "utf-8")
            elif language == "python":
                address = endpoint_address or LOCAL_ADDRESS.search(server.url)[0]
                source = "\n" * (block.map[0] + 1) + LOCAL_ADDRESS.sub(address, block.content)
                exec(compile(source, page, "exec"), namespace)
            elif language != "sh":
                assert language in DATA_LANGUAGES, f"unknown language at line {block.map[0] + 1}"
            elif not is_skipped:
                for command in split_commands(block.content):
                    match command:
                        case ["thinktwice", "serve", *_]:
                            endpoint = run_endpoint(command[1:], server)
                            endpoint_address = stack.enter_context(endpoint)
                        case ["thinktwice", *arguments]:
                            run_cli(arguments)
                        case ["curl", *arguments]:
                            run_curl(arguments, endpoint_address)
                        case _:
                            pytest.fail(f"Put <!-- not run: REASON --> above: {command}")

    server.script = reply_to_example
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "_resolve_settings", redirect_model)
    monkeypatch.setattr(dspy, "configure", lambda lm: None)
    write_data_files()
    # An example may register a method.
    with ExitStack() as stack, patch.dict(tt.programs.METHODS), dspy.context(lm=tt.load_lm()):
        yield run_blocks


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and any(list_blocks(page))],
    ids=lambda page: page.name,
)
def test_page_examples_run(page, run_page):
    run_page(page)


def test_commands_that_are_not_run_have_valid_arguments():
    commands = [
        command[command.index("thinktwice") + 1 :]
        for page in PAGES
        for language, block, is_skipped in list_blocks(page)
        if language == "sh" and is_skipped
        for command in split_commands(block.content)
        if next((word for word in command if "=" not in word), None) == "thinktwice"
    ]
    assert commands
    for name, *arguments in commands:
        get_command(app).commands[name].make_context(name, arguments)


def list_anchors(page):
    """Return the anchors that GitHub derives from the page's headings."""
    return [
        re.sub(r"[^\w -]", "", title.content.lower()).replace(" ", "-")
        for token, title in itertools.pairwise(parse_page(page))
        if token.type == "heading_open"
    ]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_page_links_point_to_existing_files_and_anchors(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        return not target.exists() or (anchor and anchor not in list_anchors(target))

    tokens = [child for token in parse_page(page) for child in token.children or ()]
    links = filter(None, (token.attrGet("href") or token.attrGet("src") for token in tokens))
    assert [link for link in links if not link.startswith("http") and is_broken(link)] == []


def test_navigation_lists_every_page():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    listed_paths = re.findall(r"[\w/-]+\.md", str(navigation))
    assert sorted(ROOT / "docs" / path for path in listed_paths) == MANUAL_PAGES


def test_tutorial_serves_a_program_that_accepts_its_ticket(run_page, capfd):
    run_page(TUTORIAL)
    response = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert response["choices"][0]["message"]["content"] == "billing"
    assert response["thinktwice"]["accepted"]


def test_recipes_print_the_expected_output(run_page, capsys):
    run_page(ROOT / "docs/recipes.md")
    assert capsys.readouterr().out.splitlines() == [
        "billing",
        "item='pears' count=18 []",
        "(('pear',),)",
        "{'accuracy': 5.0, 'fluency': 4.0} Faithful.",
        "Refunded. [7]",
    ]


def test_agent_recipe_rejects_a_call_without_a_majority(run_page, server, monkeypatch):
    monkeypatch.setitem(globals(), "refunded_orders", itertools.count())
    with pytest.raises(tt.NoMajorityError):
        run_page(ROOT / "docs/recipes.md")
    assert not any("is refunded" in request.text for request in server.requests)


def test_agent_recipe_refunds_when_only_the_other_calls_differ(run_page, monkeypatch, capsys):
    wordings = itertools.count()

    def refund_and_submit(request):
        refund = {"name": "refund", "args": {"order": 7}}
        submit = {"name": "submit", "args": {"outcome": f"Refunded, {next(wordings)}."}}
        return json.dumps({"next_thought": "Go.", "tool_calls": {"tool_calls": [refund, submit]}})

    monkeypatch.setitem(globals(), "reply_with_agent_step", refund_and_submit)
    run_page(ROOT / "docs/recipes.md")
    assert capsys.readouterr().out.endswith(" [7]\n")
