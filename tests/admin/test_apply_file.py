"""Reading a file of callers and grants."""

import re
import tomllib
from decimal import Decimal

import pytest

from gateway.admin.apply.file import as_toml
from gateway.admin.apply.reading import read
from gateway.admin.apply.toml_lines import Lines
from gateway.model.problems import Problem

CALLER = "# a comment\n[callers.bot]\n"
GRANT = '[[callers.bot.grants]]\naction = "shop.*"\n'


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("\n[tools.api]\nurl = 'x'", 2, "The keys here are: callers"),
        ("\n[[callers]]", 2, "Write a table"),
        ('\n[callers."a b"]', 2, "cannot name a caller"),
        ("\n[callers.anna.smith]", 2, "goes in quotes"),
        (CALLER + "rol = 'agent'", 3, "Did you mean role?"),
        (CALLER + "role = 'admin'\ngroups = ['a']", 3, "is no role"),
        (CALLER + "groups = ['a']", 3, "the role agent does not"),
        (CALLER + "role = 'approver'\ngroups = [\n'a',\n'b c']", 6, "cannot name a group"),
        (CALLER + "subjects = [{ issuer = 'corp' }]", 3, "lacks subject"),
        (CALLER + "subjects = [{ issuer = 'corp', subject = 12 }]", 3, "Write text"),
        (CALLER + "[callers.bot.grants]", 3, "two brackets"),
        (CALLER + "grants = [\n{ action = 'a.b' },\n{ actoin = 'a.c' }]", 5, "mean action?"),
        (GRANT + "[[callers.bot.grants]]\napprovals = 2", 3, "lacks action"),
        (GRANT + GRANT + "max = 500", 5, "table of fields"),
        (GRANT + "max = { amount = 5 }", 3, "try 'body.amount'"),
        (GRANT + "max = { body.a = {} }", 3, "one amount"),
        (GRANT + "max = { body.a = true }", 3, "one amount"),
        (GRANT + "max = { body.a = 1, 'body[a]' = 2 }", 3, "two different limits"),
        (GRANT + "[callers.bot.grants.max]\nbody.a = 1\nbody.b = -1", 5, "no sign"),
        *(
            (GRANT + f"max.body.a = {amount}", 3, "is not a limit")
            for amount in ("inf", "nan", "1e999999999", "1e" + "9" * 30, "'1,000'")
        ),
        (GRANT + "max = { body.a = 1,000 }", 3, "not valid TOML"),
        (GRANT + "budgets = ['calls=1/day',\n", 3, "where the file ends"),
        (GRANT + "budgets = ['calls=1/day', # ]\n'calls=1/year']", 4, "is no budget"),
        (GRANT + "budgets = ['calls=1/day', 'calls=2/day']", 3, "Two budgets"),
        (GRANT + "approvals = true", 3, "whole number"),
        (GRANT + "expires = '8h'", 3, "begin anew"),
        (GRANT + "expires = 2031-01-31", 3, "with its offset"),
        (GRANT + "expires = 2031-01-31 17:00:00", 3, "with its offset"),
    ],
)
def test_a_mistake_is_named_once_with_its_line(text, line, said):
    with pytest.raises(Problem) as raised:
        read("f", text.encode())
    assert re.findall(r"line (\d+)", raised.value.detail) == [str(line)]
    assert said in raised.value.detail


@pytest.mark.parametrize("content", [b"", b"# nobody\n", b"[callers]\n"])
def test_a_file_with_no_caller_is_refused(content):
    with pytest.raises(Problem, match="names no caller"):
        read("f", content)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_amounts_are_exact_however_the_file_is_saved(ending):
    text = GRANT + 'max = { body.a = 0.100_000_000_000_000_000_1, "body.b" = "2.50", body.c = 1e3 }'
    file = read("f", text.replace("\n", ending).encode("utf-8-sig"))
    exact = {"body.a": Decimal("0.1000000000000000001"), "body.b": Decimal("2.5"), "body.c": 1000}
    assert file.callers["bot"].grants[0].max == exact
    assert read("f", as_toml(file.callers).encode()).callers == file.callers


def test_text_that_looks_like_toml_moves_no_line():
    text = "\n".join(
        [
            'a = """',
            '[[t]] \\""" # "',
            'x = 1"""""',
            "b = '''",
            "[t] ''''' # it's",
            '[[ t ]] # "',
            '[[t]]\n"q\\u002e]=" . \'#\' = [ [1, "]"], # ,',
            "  { x = 1979-05-27 07:32:00Z, y = [] }, '', ]",
            "[[t.u]]\n[[t.u]]\nx = ''",
        ]
    )
    assert tomllib.loads(text)["t"][1]["q.]="]["#"][1]["y"] == []
    lines, listed = Lines(text), ("t", 1, "q.]=", "#")
    places = [("b",), ("t", 0), ("t", 1), (*listed, 0), (*listed, 1, "y"), ("t", 1, "u", 1, "x")]
    assert [lines.of(*place) for place in places] == [4, 6, 7, 8, 9, 12]
