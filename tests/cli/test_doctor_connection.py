"""Addresses, keys and things that are not vLLM. Every address here is a socket that the test holds."""

import base64
import socket

import pytest

from tests.cli.mock_server import MockVllm, listen
from vllm_patches.cli import connection, main

KEY = "sk-very-secret"


@pytest.fixture
def unused_port():
    """Bound, so that nothing else takes it, but not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def address_of(held):
    return f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    "form", ["{}", "{}/v1", "http://{}/", "http://{}/v1/", "HTTP://{}/v1/chat/completions", " http://{}?a=b "]
)
def test_a_url_works_with_or_without_a_scheme_and_v1(doctor, form):
    with listen(MockVllm()) as url:
        outcome = doctor(form.format(url.removeprefix("http://")))
    assert (outcome.status, outcome.report["url"]) == (0, url)


def test_doctor_takes_the_key_from_the_environment(doctor, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with listen(MockVllm(api_key=KEY)) as url:
        assert doctor(url).status == 0


@pytest.mark.parametrize(
    ("login", "arguments", "sent"),
    [
        ("", [], f"Bearer {KEY}"),
        ("", ["--api-key", "given"], "Bearer given"),
        ("", ["--api-key", "given "], "Bearer given"),
        ("", ["--api-key", ""], None),
        ("a:b@", [], "Basic YTpi"),
    ],
)
def test_spans_takes_the_key_from_the_environment_unless_given_another(monkeypatch, login, arguments, sent):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    seen = []
    with listen(
        lambda path, headers, body: seen.append(headers["Authorization"]) or (200, {"data": []})
    ) as url:
        assert main(["spans", "list", "--url", url.replace("//", f"//{login}"), *arguments]) == 0
    assert seen == [sent]


def test_a_path_before_v1_is_kept(doctor):
    server = MockVllm()
    with listen(lambda path, *rest: server(path.partition("/team")[2], *rest)) as url:
        assert doctor(f"{url}/team/v1").status == 0


def test_where_nothing_listens_it_says_so(doctor, unused_port):
    url = address_of(unused_port)
    assert doctor(url).only_failure()["detail"] == f"Nothing listens at {url}."


def test_a_server_that_never_answers_is_given_up(doctor, unused_port, monkeypatch):
    monkeypatch.setattr(connection, "GET_TIMEOUT_SECONDS", 0.1)
    unused_port.listen()
    assert "no answer in 0.1 seconds" in doctor(address_of(unused_port)).only_failure()["detail"]


def test_https_to_a_server_without_tls_suggests_http(doctor):
    with listen(MockVllm()) as url:
        assert "Use http://" in doctor(url.replace("http:", "https:")).only_failure()["remedy"]


def test_a_proxy_in_the_environment_is_not_used_for_loopback(doctor, unused_port, monkeypatch):
    monkeypatch.setenv("http_proxy", address_of(unused_port))
    monkeypatch.setenv("no_proxy", "")
    with listen(MockVllm()) as url:
        assert doctor(url).status == 0


def test_another_host_is_reached_through_the_proxy(doctor, unused_port, monkeypatch):
    monkeypatch.setattr(connection, "_is_loopback", lambda host: False)
    monkeypatch.setenv("no_proxy", "")
    url, paths = address_of(unused_port), []
    with listen(lambda path, *rest: paths.append(path) or (404, "")) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        doctor(url)
    assert paths == [f"{url}/v1/models"]


def test_a_long_body_is_not_read_to_its_end(monkeypatch):
    monkeypatch.setattr(connection, "_LARGEST_BODY", 4096)
    with listen(lambda *request: (200, "a" * 2**20)) as url:
        assert 4096 <= len(connection.Connection(url, None).get("/metrics")) < 2**17


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((200, "<html>Welcome</html>"), "This is not vLLM"),
        ((404, "<html>Not found</html>"), "This is not vLLM"),
        ((200, ["a", "list"]), "This is not vLLM"),
        ((200, {"data": [{"id": "gpt", "owned_by": "openai"}]}), "This is not vLLM"),
        ((502, "<html>nginx</html>"), "HTTP 502: Bad Gateway"),
        ((429, {"error": {"message": "slow\x1b[2J\ndown"}}), "HTTP 429: slow [2J down"),
        ((None, "SSH-2.0\r\n"), "gave no HTTP answer"),
        ((None, ""), "gave no HTTP answer"),
    ],
)
def test_something_else_is_named_after_one_request(doctor, answer, said):
    paths = []
    with listen(lambda path, *rest: paths.append(path) or answer) as url:
        assert said in doctor(url).only_failure()["detail"]
    assert paths == ["/v1/models"]


def test_completions_in_another_form_are_not_taken_for_vllms(doctor):
    server = MockVllm()
    with listen(
        lambda path, headers, body: (200, {"choices": [{}]}) if body else server(path, headers, body)
    ) as url:
        assert "lacks vLLM's fields" in doctor(url).only_failure()["detail"]


def test_the_right_key_passes_and_a_wrong_or_missing_one_is_named(doctor):
    with listen(MockVllm(api_key=KEY)) as url:
        right, wrong, missing = (
            doctor(url, "--api-key", KEY),
            doctor(url, "--api-key", "sk-other"),
            doctor(url),
        )
    assert right.status == 0
    assert "refused the key" in wrong.only_failure()["detail"]
    assert "wants a key" in missing.only_failure()["detail"]
    assert "sk-" not in str([right, wrong])


@pytest.mark.parametrize(
    ("login", "arguments", "sent"),
    [
        ("", ["--api-key", KEY], f"Bearer {KEY}"),
        ("alice:very%2Fsecret@", [], f"Basic {base64.b64encode(b'alice:very/secret').decode()}"),
    ],
)
def test_credentials_are_sent_but_not_printed_even_if_the_server_repeats_them(doctor, login, arguments, sent):
    seen = []

    def repeat(path, headers, body):
        seen.append(headers["Authorization"])
        return 500, {"error": {"message": f"failed for {seen[-1]}"}}

    with listen(repeat) as url:
        outcome = doctor(url.replace("//", f"//{login}") + "/v1?token=very-secret", *arguments)
    assert seen == [sent]
    assert outcome.report["url"] == url
    assert outcome.only_failure()["detail"].endswith(f"failed for {sent.split()[0]} ***")
    assert "secret" not in str(outcome)


@pytest.mark.parametrize("status", [301, 302, 307])
def test_a_redirect_is_reported_and_not_followed(doctor, status):
    elsewhere = MockVllm()
    with listen(elsewhere) as target:
        location = ("Location", f"{target}/v1/models?token=very-secret")
        with listen(lambda *request: (status, "", location)) as url:
            failure = doctor(url, "--api-key", KEY).only_failure()
    assert f"redirects to {target}, and" in failure["detail"]
    assert elsewhere.received == []


@pytest.mark.parametrize(
    ("url", "key", "named"),
    [
        ("", KEY, "--url"),
        ("ftp://{}", KEY, "--url"),
        ("http://alice:very-secret@{}x", KEY, "--url"),
        ("http://alice:very/secret@{}", KEY, "--url"),
        ("http://{}/very secret", KEY, "--url"),
        ("http://{}", f"{KEY}\n", "--api-key"),
    ],
)
def test_a_malformed_argument_is_one_line_that_does_not_repeat_it(capsys, unused_port, url, key, named):
    host = address_of(unused_port).removeprefix("http://")
    assert main(["doctor", "--url", url.format(host), "--api-key", key]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith(f"vllm-patches doctor: {named} ")
    assert "secret" not in err
