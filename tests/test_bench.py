"""The benchmark runs, and refuses a wrong result. Nothing here depends on speed."""

import httpx
import pytest

from bench import throughput
from bench.load import check_answers
from bench.nginx import Nginx
from bench.sample import Sample, WrongResult
from tests.support.programs import program

ANSWER = '{"key":"k","task":"1"}'


def test_each_kind_of_run_passes_its_own_checks():
    assert len(throughput.BODY.encode()) == 300
    with throughput.rig(program("nginx"), program("wrk")) as (floor, load, _):
        samples = {
            (throughput.FLOOR, 4): [floor.effects(4, seconds=2)],
            (throughput.EFFECTS, 4): [load.effects(4, seconds=2)],
            (throughput.REPLAYS, 4): [load.replays(4, seconds=2)],
        }
        assert load.peak_megabytes() > 10
    assert "| Gateway, replays | 4 |" in throughput.table(samples)


def test_a_duplicate_at_the_tool_is_caught(tmp_path):
    with Nginx(program("nginx"), tmp_path / "nginx") as tool, httpx.Client(trust_env=False) as http:
        request = http.build_request("POST", f"{tool.start().url}/tasks", headers={"X-Key": "k"})
        answer = http.send(request).text
        assert tool.ledger() == {"k": answer}
        http.send(request)
        with pytest.raises(WrongResult, match="the key k twice"):
            tool.ledger()


@pytest.mark.parametrize(
    "answer",
    [
        '503 - false {"code":"unavailable"}',
        f"201 succeeded true {ANSWER}",
        '201 succeeded false {"key":"k","task":"2"}',
    ],
)
def test_a_wrong_answer_is_caught(answer):
    assert check_answers([f"201 succeeded false {ANSWER}"], {"k": ANSWER}, replayed=False) == ["k"]
    with pytest.raises(WrongResult):
        check_answers([answer], {"k": ANSWER}, replayed=False)


@pytest.mark.parametrize(
    ("rates", "megabytes", "missed"),
    [([1, 1000, 1000], 199, 0), ([999, 999, 9000], 199, 1), ([1000], 200, 1)],
)
def test_the_bar_is_a_third_of_the_floor_in_under_200_megabytes(rates, megabytes, missed):
    samples = {
        (throughput.FLOOR, 64): [Sample(3000, 1, 1)],
        (throughput.EFFECTS, 64): [Sample(rate, 1, 1) for rate in rates],
    }
    assert len(list(throughput.shortfalls(samples, megabytes))) == missed
