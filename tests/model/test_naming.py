"""The calls that an edit moves are found, as judged by sending every request to both tools."""

import random
from itertools import product

from gateway.admin.action_changes import naming_of
from gateway.config.http import HttpTool
from gateway.model.messages import Request
from gateway.model.naming import moves
from gateway.model.problems import Problem
from gateway.model.request.content import LazyContent

SEEDS = 15
PATHS = ["/a", "/{x}", "/a/b", "/a/{y}", "/{x}/b", "/{x}/{y}", "/a/{y...}", "/{x...}"]
PATHS += ["/a/{y}:go", "/{x...}:go", "/a/b{y}"]
WHENS = [None, None, "query.k == 'p'", "query.k == 'q'", "query.j != `null`"]
SEGMENTS = ["a", "b", "z", "z:go", "bz", "bz:go"]
SENT = [("",), *product(SEGMENTS), *product("az", SEGMENTS), *product("az", "bz", SEGMENTS)]
REQUESTS = [
    Request("POST", "/".join(("", *segments)), k + j, (), b"")
    for segments in SENT
    for k, j in product(("", "k=p", "k=q"), ("", "&j=1"))
]


def tool_of(chosen, unmatched):
    operations = {
        name: {"match": f"POST {path}"} | ({"when": when} if when else {})
        for (path, when), name in chosen
    }
    return HttpTool(url="http://127.0.0.1:9", operations=operations, unmatched=unmatched)


def action(tool, request):
    try:
        name = tool.find_operation(request, LazyContent(request, {}))
    except Problem:
        return "unclear"
    return name or ("post" if tool.unmatched == "allow" else None)


def test_the_moves_are_those_that_requests_make():
    for seed in range(SEEDS):
        draw = random.Random(seed)
        pool = list(dict.fromkeys((draw.choice(PATHS), draw.choice(WHENS)) for _ in range(5)))
        old, new = (
            tool_of(
                [(each, f"op{pool.index(each)}{draw.choice('aaab')}") for each in chosen],
                draw.choice(["allow", "deny"]),
            )
            for chosen in (draw.sample(pool, draw.randint(0, len(pool))) for _ in range(2))
        )
        made = {(action(old, each), action(new, each)) for each in REQUESTS}
        made = {pair for pair in made if pair[0] not in (None, pair[1]) and "unclear" not in pair}
        listed = moves(naming_of(old), naming_of(new), lambda *_: False)
        found = {(each.old.name, each.new and each.new.name) for each in listed}
        # It also finds other methods' calls refused, and paths that have become unclear.
        assert made <= found and all(after is None for _, after in found - made), seed
