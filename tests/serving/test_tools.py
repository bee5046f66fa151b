"""`disagg bench`, `status` and `wait` against a running deployment."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from disagg_cli.local.ports import reserve_port
from tests.support.up import disagg

SMALL = ("--requests=12", "--input-tokens=20", "--output-tokens=10")


@pytest.mark.parametrize("load", ["--concurrency=4", "--rate=50"])
def test_bench_reports_as_a_table_json_and_html(served, tmp_path, load):
    files = [f"--json={tmp_path}/run.json", f"--html={tmp_path}/run.html"]
    run = disagg("bench", f"{served.url}/v1/", load, *SMALL, *files)
    assert (run.returncode, "Inter-token latency" in run.stdout) == (0, True)
    summary = json.loads((tmp_path / "run.json").read_text())
    assert [summary[key] for key in ("succeeded", "inputTokens", "outputTokens")] == [12, 240, 120]
    assert summary["goodput"] == summary["requestsPerSecond"] > 0
    assert (tmp_path / "run.html").read_text().count("<svg") == 3


def test_bench_replays_a_traces_times_lengths_and_shared_prefixes(served):
    rows = [(0, 600, 3, [1, 2]), (4000, 700, 5, [1, 3]), (4000, 20, 1, [4]), (10**9, 20, 1, [5])]
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    trace = "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    cached = served.worker("gen")["cachedTokens"]
    options = ("--trace=-", "--speed=2", "--requests=3", "--concurrency=1", "--json=-")
    summary = json.loads(disagg("bench", served.url, *options, stdin=trace).stdout)
    assert [summary[key] for key in ("succeeded", "inputTokens", "outputTokens")] == [3, 1320, 9]
    assert summary["seconds"] >= 2
    assert served.worker("gen")["cachedTokens"] - cached == 512


def test_a_missed_threshold_sets_the_exit_code(served):
    run = disagg("bench", served.url, *SMALL, "--slo-ttft-ms=0", "--min-goodput=1", "--max-itl-ms=60000")
    assert (run.returncode, run.stderr.splitlines()[-1]) == (
        1,
        "error: --min-goodput is 1, and the run had 0.",
    )


def test_failed_requests_are_counted_by_code(served):
    run = disagg("bench", served.url, "--requests=3", "--input-tokens=5000")
    assert (run.returncode, "3 got context_length_exceeded" in run.stdout) == (1, True)


def test_bench_needs_nothing_but_openais_api():
    class Plain(BaseHTTPRequestHandler):
        def answer(self, status, kind, text):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.answer(
                200 if self.path == "/v1/models" else 404, "application/json", '{"data": [{"id": "<b>"}]}'
            )

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            deltas = [{"delta": {"content": "word"}}] * 3 + [{"delta": {}, "finish_reason": "stop"}]
            events = [json.dumps({"choices": [delta]}) for delta in deltas] + ["[DONE]"]
            self.answer(200, "text/event-stream", "".join(f"data:{event}\r\n\r\n" for event in events))

    bodies = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Plain) as server:
        threading.Thread(target=server.serve_forever).start()
        options = ("--chat", "--no-ignore-eos", "--requests=4", "--html=-")
        run = disagg("bench", f"127.0.0.1:{server.server_port}", *options)
        server.shutdown()
    assert (run.returncode, "<h1>&lt;b&gt;</h1>" in run.stdout, "12 out" in run.stdout) == (0, True, True)
    assert set(bodies[0]) == {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}


def test_bench_waits_for_the_workers_of_a_router_that_comes_up_between_two_of_its_calls():
    answers = {
        "/status": {"ready": False, "problem": "No GEN serves.", "inFlight": 0, "workers": []},
        "/v1/models": {"data": [{"id": "m"}]},
    }
    calls = []

    class ComingUp(BaseHTTPRequestHandler):
        def do_GET(self):
            is_up = bool(calls)
            calls.append(self.path)
            self.send_response(200 if is_up else 503)
            self.end_headers()
            self.wfile.write(json.dumps(answers[self.path] if is_up else {}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), ComingUp) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run = disagg("bench", f"http://127.0.0.1:{server.server_port}", "--wait=1")
        server.shutdown()
    assert run.returncode == 1
    assert "No GEN serves. With --wait" in run.stderr


def test_status_and_wait_take_a_url(served):
    assert all(word in disagg("status", served.url).stdout for word in ("Ready", "tiny-ctx-0", "Leased"))
    assert len(json.loads(disagg("status", served.url, "--json").stdout)["router"]["workers"]) == 2
    assert disagg("wait", served.url).returncode == 0


def test_a_port_means_this_machine(served):
    assert served.url in disagg("status", served.url.rpartition(":")[2]).stdout


def test_status_and_wait_say_when_nothing_answers():
    with reserve_port() as closed:
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for run in (disagg("status", url), disagg("wait", url, "--timeout=1s")):
            assert (run.returncode, "No disagg router answers" in run.stdout) == (1, True)
