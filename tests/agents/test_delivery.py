"""Only a reply that reaches its agent or harness is trained."""

import asyncio
import json
import socket
import threading
import time
import urllib.parse

import anthropic
import httpx
import openai
import pytest

from tests.agents.support import ASKING, END, WAITING_AGENT, Player, episode, write
from tests.support.chat import said

OTHER = [said("user", "Where?")]


def player_of(tmp_path, source, *keys):
    """Its model answers the prompt "When?" only once `player.gate` is set."""
    player = Player(f"rollout.agent.function={write(tmp_path / 'waits.py', source)}:agent", *keys)
    player.gate = threading.Event()
    player.is_sampling = threading.Event()

    async def generate(assignment, request):
        response = await player.scripts[assignment.number](request)
        if "When?" in player.tokenizer.decode(request.prompt.tolist()):
            player.is_sampling.set()
            await asyncio.to_thread(player.gate.wait, 30)
        return response

    player.runner._generate = generate
    return player


def trained(player, outcome):
    return [player.tokenizer.decode(row.response[row.turns >= 0].tolist()) for row in outcome.rows]


def sent(access, link=None, **fields):
    """Return a socket on which a request has gone out."""
    url = urllib.parse.urlparse(access["base_url"])
    body = json.dumps({"messages": ASKING} | fields)
    link = link or socket.create_connection((url.hostname, url.port), timeout=30)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {access['api_key']}"
    link.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return link


def test_the_stock_clients_retry_gets_the_open_calls_result(tmp_path):
    player = player_of(tmp_path, WAITING_AGENT, "rollout.multi_turn.max_assistant_turns=1")
    tries = []

    def count(request):
        tries.append(request)
        if len(tries) == 3:
            player.gate.set()

    with episode(player, f"first{END}", f"second{END}", f"third{END}") as access:
        http = httpx.Client(event_hooks={"request": [count]})
        client = openai.OpenAI(**access | {"max_retries": 5}, timeout=0.3, http_client=http)
        reply = client.chat.completions.create(model="m", messages=ASKING)
    assert reply.choices[0].message.content == "first" and len(player.script.requests) == 1
    assert trained(player, player.outcome) == [f"first{END}"] and not player.outcome.is_truncated


@pytest.mark.parametrize("streams", [False, True])
def test_a_reply_that_nobody_waits_for_is_not_trained_and_takes_no_budget(tmp_path, streams):
    player = player_of(tmp_path, WAITING_AGENT)
    with episode(player, "x" * 5000, f"seen{END}") as access:
        with sent(access, stream=streams):
            assert player.is_sampling.wait(30)
        openai.OpenAI(**access, timeout=5).chat.completions.create(model="m", messages=OTHER)
        player.gate.set()
    record = player.outcome.record
    assert trained(player, player.outcome) == [f"seen{END}"] and not player.outcome.is_truncated
    assert (record["tokens"], record["last_words"], record["counts"]["undelivered_replies"]) == (5, "seen", 1)
    assert player.script.requests[1].sampling.max_tokens == 3000


@pytest.mark.parametrize(("reads", "replies"), [(False, ["first"]), (True, ["first", "second"])])
def test_a_request_is_a_retry_only_if_its_reply_was_left_unread(tmp_path, reads, replies):
    player = player_of(tmp_path, WAITING_AGENT)
    player.gate.set()
    with episode(player, f"first{END}", f"second{END}") as access:
        for has_patience in reads, True:
            with sent(access) as link:
                while b"usage" not in link.recv(9999, socket.MSG_PEEK):
                    time.sleep(0.01)
                if has_patience:
                    last = link.recv(9999)
    assert trained(player, player.outcome) == [reply + END for reply in replies] and replies[-1].encode() in last


def test_a_refused_request_shows_that_the_reply_before_it_was_read(tmp_path):
    player = player_of(tmp_path, WAITING_AGENT)
    player.gate.set()
    with episode(player, f"first{END}", f"second{END}") as access:
        with sent(access) as link:
            while b"usage" not in link.recv(9999):
                pass
            sent(access, link, n=2)
            link.recv(1, socket.MSG_PEEK)  # the refusal stays unread, so closing resets the connection
        with sent(access) as link:
            while b"usage" not in link.recv(9999):
                pass
    assert trained(player, player.outcome) == [f"first{END}", f"second{END}"]


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_stream_sends_its_headers_at_once_and_outlasts_the_clients_timeout(tmp_path, api):
    player = player_of(tmp_path, WAITING_AGENT)
    with episode(player, f"late{END}") as access:
        options = dict(model="m", messages=ASKING, max_tokens=9, stream=True, timeout=1.5)
        if api == "openai":
            stream = openai.OpenAI(**access).chat.completions.create(**options)
        else:
            stream = anthropic.Anthropic(**access).messages.create(**options)
        threading.Timer(2, player.gate.set).start()
        assert "late" in "".join(event.model_dump_json() for event in stream)
    assert trained(player, player.outcome) == [f"late{END}"]


def test_a_stream_at_a_limit_is_refused_with_a_status(tmp_path):
    player = player_of(tmp_path, WAITING_AGENT, "rollout.multi_turn.max_assistant_turns=1")
    with episode(player, f"a{END}") as access:
        create = openai.OpenAI(**access).chat.completions.create
        first = create(model="m", messages=ASKING, stream=True)
        waiting = create(model="m", messages=OTHER, stream=True)
        player.gate.set()
        list(first)
        with pytest.raises(openai.APIError, match="its 1 turn"):
            list(waiting)
        with pytest.raises(openai.BadRequestError, match="its 1 turn"):
            create(model="m", messages=OTHER, stream=True)


@pytest.mark.parametrize(
    ("giving_up", "then", "replies"),
    [
        ("await asyncio.wait_for(slow, 0.1)", "Where?", ["second"]),
        ("await asyncio.wait_for(slow, 0.1)", "When?", ["first"]),
        ("await asyncio.wait([asyncio.create_task(slow)], timeout=0.1)", "Where?", ["second"]),
    ],
    ids=["asks otherwise", "asks again", "leaves it open"],
)
def test_an_agent_that_gives_up_waiting_is_trained_on_what_it_saw(tmp_path, giving_up, then, replies):
    source = f"""
        import asyncio, contextlib

        async def agent(task, model):
            slow = model.chat("When?", max_tokens=9)
            with contextlib.suppress(TimeoutError):
                {giving_up}
            return {{"score": 1, "seen": (await model.chat("{then}", max_tokens=9)).text}}
    """
    player = player_of(tmp_path, source)
    outcome = player.begin(f"first{END}", f"second{END}")
    assert player.is_sampling.wait(30)
    time.sleep(0.7)
    player.gate.set()
    assert trained(player, outcome.result(30)) == [reply + END for reply in replies]


def test_a_reply_that_comes_as_the_agent_gives_up_is_not_trained(tmp_path):
    source = """
        import asyncio, time

        async def agent(task, model):
            late = asyncio.create_task(model.chat("Why?"))
            await asyncio.sleep(0)
            while not model.episode.calls:  # the reply is on its way to this loop, which is held up
                time.sleep(0.01)
            late.cancel()
            await asyncio.wait([late])
            await model.chat("Where?")
            return 1
    """
    player = player_of(tmp_path, source)
    assert trained(player, player.play(f"first{END}", f"second{END}")) == [f"second{END}"]
