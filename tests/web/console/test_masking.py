"""A message is shown as it was sent, but for what is marked as masked."""

import gzip
import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.settings import Config
from gateway.masking.messages import SHOWN_BYTES, Masker
from gateway.masking.untrusted_text import Kind
from gateway.model.messages import Answer, Request

SECRET = "s3cret/é 1"
CONFIG = Config(
    console={
        "mask": ["body.card.number", "body.password", "query.pin", "path.token"],
        "mask_headers": ["X-Api-Key"],
    }
)
JSON, FORM = "application/json", "application/x-www-form-urlencoded"


def text(pieces):
    return "".join("█" if kind is Kind.MASKED else piece for kind, piece in pieces)


def request(body=b"", media_type=JSON, headers=(), path="/", query="", masker=None, match=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    sent = Request("POST", path, query, (("content-type", media_type), *headers), body)
    return (masker or Masker(CONFIG)).request(sent, match)


def answer(body, media_type=JSON, whole=True, to=None):
    masker = Masker(CONFIG)
    request(to or {"password": SECRET}, masker=masker)
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return masker.answer(Answer(500, (("content-type", media_type),), body, whole))


def flat(shown):
    return " ".join(text(shown.body).split())


def test_json_keeps_its_order_and_its_numbers():
    shown = request(b'{"z":9007199254740993.10,"a":[1e2,{},[]],"n":"Zo\\u00eb \\"x\\"\\n"}')
    assert text(shown.body) == (
        '{\n  "z": 9007199254740993.10,\n  "a": [\n    1e2,\n    {},\n    []\n  ],\n'
        '  "n": "Zoë \\"x\\"\\n"\n}'
    )
    assert (shown.masked, shown.omissions) == (set(), [])


@pytest.mark.parametrize(
    ("body", "media_type", "wanted"),
    [
        (
            {"card": {"number": 4242, "year": 31}, "number": 7},
            JSON,
            '{ "card": { "number": █, "year": 31 }, "number": 7 }',
        ),
        (
            {"all": [{"Card": [{"NUMBER": 1}]}], "n": 2},
            JSON,
            '{ "all": [ { "Card": [ { "NUMBER": █ } ] } ], "n": 2 }',
        ),
        ({"password": {"a": [1, {}]}, "n": 2}, JSON, '{ "password": █, "n": 2 }'),
        (b'{"p\\u0061ssword":1}', JSON, '{ "password": █ }'),
        (b'\xef\xbb\xbf\r\n{"password":1}', JSON, '{ "password": █ }'),
        ('{"password":1}'.encode("utf-16"), JSON, '{ "password": █ }'),
        ({"password": 1}, FORM, '{ "password": █ }'),
        ({"text": '{"password":1,"n":2}'}, JSON, '{ "text": "{ "password": █, "n": 2 }" }'),
        (
            b"card%5Bnumber%5D=1&n=a+b&password=1&password=2",
            FORM,
            "card[number] = █ n = a b password = █ password = █",
        ),
        (b'payload={"password":1}', FORM, 'payload = { "password": █ }'),
        (b"<password>1</password>", "text/xml", "█"),
        (b"{'password': 1}", "text/plain", "█"),
        ("password=1".encode("utf-16"), "text/plain", "█"),
    ],
)
def test_a_field_is_masked_however_it_is_written(body, media_type, wanted):
    for shown in (request(body, media_type), answer(body, media_type)):
        assert flat(shown) == wanted
        assert shown.masked
        assert bool(shown.omissions) == (wanted == "█")


@pytest.mark.parametrize("note", ["[passwords] send it", "[a] sequence_number", "[a] renumber"])
def test_a_name_within_another_word_masks_nothing(note):
    for shown in (request({"note": note}), request(note.encode(), "text/plain")):
        assert (note in flat(shown), shown.masked, shown.omissions) == (True, set(), [])


@pytest.mark.parametrize(
    "note", ["[Password] send it", "{'password': 1}", "[a] %22password%22", r"[a] \npassword: 1"]
)
def test_a_text_that_is_masked_whole_is_an_omission(note):
    shown = request([note, note])
    assert (flat(shown), len(shown.omissions)) == ('[ "█", "█" ]', 1)
    assert shown.masked == {"a text that names body.password"}


def test_gzip_and_multipart_are_read():
    packed = request(gzip.compress(b'{"password":1}'), headers=[("content-encoding", "gzip")])
    assert flat(packed) == '{ "password": █ }'
    made = httpx.Request("POST", "/", data={"password": SECRET, "n": "2"}, files={"f": b"content"})
    shown = request(made.read(), made.headers["content-type"])
    assert flat(shown).startswith('{ "password": █, "n": "2", "f": {')
    assert shown.omissions == ["A file is shown by its size and digest, not its content."]


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("/cards/tok/uses", "/cards/█/uses"),
        ("//cards/tok/uses/", "//cards/█/uses/"),
        ("/cards%2Ftok/uses", "█"),
    ],
)
def test_the_path_the_query_and_headers_are_masked(path, wanted):
    headers = [("x-api-key", "abc")]
    shown = request(b"", JSON, headers, path, "PIN=1&a=%0A", match="POST /cards/{token}/uses")
    assert text(shown.line) == f"POST {wanted}"
    assert text(shown.query) == "PIN = █\na = \\n"
    assert text(shown.headers).endswith("x-api-key: █")
    assert shown.masked == {"path.token", "query.pin", "the header x-api-key"}


def test_a_masked_value_is_masked_where_the_tool_repeats_it():
    assert flat(answer({"error": f"bad {SECRET}!"})) == '{ "error": "bad █!" }'
    assert flat(answer(b"see ?x=s3cret%2F%C3%A9+1", "text/plain")) == "see ?x=█"
    assert flat(answer({"id": 4242}, to={"card": {"number": 4242}})) == '{ "id": █ }'


def test_many_like_values_are_found_in_a_long_answer():
    sent = {"password": [f"{'a' * 200}{n}." for n in range(199)]}
    start = "İ" + "a" * 100_000
    assert flat(answer([f"{start}{'A' * 200}57.\0!"], to=sent)) == f'[ "{start}█\\x00!" ]'


def test_an_answer_is_withheld_where_the_masked_values_are_not_all_known():
    for sent in ({"a": "x" * SHOWN_BYTES, "password": SECRET}, b"<password>1</password>"):
        assert flat(answer({"error": SECRET}, to=sent)) == "█"


def test_a_caller_cannot_hide_an_amount_behind_a_masked_field():
    assert (
        flat(request({"password": "99999", "amount": 99999}))
        == '{ "password": █, "amount": 99999 }'
    )


def test_evidence_is_masked_wherever_it_was_cut():
    whole = json.dumps({"a": ["é", {"password": "zzzz"}], "card": {"number": 9999}}).encode()
    for length in range(1, len(whole)):
        shown = answer(whole[:length], whole=False)
        assert not {"z", "9"} & set(flat(shown))
        assert shown.omissions == ["Only the start of the body was kept."]


def test_unseen_characters_are_spelled_out():
    shown = request({"to": "a\u202eb\u200b\u3164\x1b"})
    assert [piece for kind, piece in shown.body if kind is Kind.ESCAPE] == [
        "\\u202e",
        "\\u200b\\u3164\\x1b",
    ]


DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\é{[:, '),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('ab"\\{'), inner),
    max_leaves=8,
)


@settings(max_examples=50)
@given(DOCUMENTS)
def test_what_is_not_masked_reads_back_as_what_was_sent(document):
    assert json.loads(text(request([document]).body)) == [document]


@given(
    st.lists(
        st.sampled_from([*(bytes([c]) for c in b'{}[]:,"\\ 1&=%\xff\0'), b'"password"', b"\\ud800"])
    ),
    st.sampled_from(
        [JSON, FORM, "multipart/form-data; boundary=1", "", "é; charset*=é''%ff; a*0=1; a*=2"]
    ),
    st.booleans(),
)
def test_any_answer_can_be_shown(parts, media_type, whole):
    assert text(answer(b"".join(parts), media_type, whole).body).replace("\n", "").isprintable()
