"""Many requests to one server, with disconnects and bad requests among them.

Every text is compared with what `LLM` gives for the same prompt and seed. It exits with 1 on a
wrong text or status, a page that stays in use, or memory that grows.

    python benchmarks/serve_soak.py --requests 20000 --ranks 2
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter

import psutil
from serve_client import events, metrics, serving, session

from graphfence import LLM

MODEL = "random:micro"
CASES = 2000
# The new tokens that a client asks for when it is going to leave.
LONG = 600
# Of the server and its ranks, from the first quarter's end to the last request.
GROWTH_MB = 20
BAD = [
    ({"prompt": [10**6]}, 400),
    ({"prompt": ""}, 400),
    ({"prompt": "a", "max_tokens": 10**6}, 400),
    ({"prompt": "a", "n": 1000}, 400),
    ({"prompt": "a", "suffix": "b"}, 400),
    ({"prompt": "a", "response_format": {"type": "json_schema"}}, 400),
    ({"prompt": "a", "model": "another"}, 404),
    ("not an object", 400),
]


def make_cases(rng: random.Random, count: int) -> list[tuple[dict, str]]:
    """Bodies and their texts. Prompts share prefixes, so that pages are shared."""
    starts = [rng.choices(range(1000), k=rng.randint(0, 80)) for _ in range(20)]
    cases = []
    with LLM(MODEL, device="cpu") as llm:
        for _ in range(count):
            prompt = rng.choice(starts) + rng.choices(range(1000), k=rng.randint(1, 12))
            drawn = {"temperature": rng.choice([0, 1]), "seed": rng.randrange(2**32)}
            new = rng.randint(4, 16)
            out = llm.generate(prompt, max_new_tokens=new, **drawn)
            cases.append(({"prompt": prompt, "max_tokens": new, **drawn}, out.text))
    return cases


async def one_request(http, rng: random.Random, body: dict, expected: str) -> str:
    """How it ended."""
    kind = rng.choices(["whole", "stream", "leave", "leave early", "bad"], [35, 35, 12, 8, 10])[0]
    if kind == "bad":
        bad, status = rng.choice(BAD)
        async with http.post("/v1/completions", json=bad) as response:
            refused = response.status == status and "message" in (await response.json())["error"]
        return kind if refused else "WRONG status"
    if kind == "leave early":
        try:
            async with asyncio.timeout(rng.uniform(0, 0.1)):
                await http.post("/v1/completions", json={**body, "max_tokens": LONG})
        except TimeoutError:
            return kind
        return "WRONG early end"
    if kind == "whole":
        async with http.post("/v1/completions", json=body) as response:
            text = (await response.json())["choices"][0]["text"]
        return kind if text == expected else "WRONG text"
    longer = {"max_tokens": LONG} if kind == "leave" else {}
    text, wanted = "", rng.randint(1, 4)
    async with http.post("/v1/completions", json={**body, **longer, "stream": True}) as response:
        async for event in events(response):
            text += event["choices"][0]["text"]
            if longer and len(text) >= wanted:
                response.close()
                break
    if longer:
        # The expected text may end inside a character, which the longer one completes.
        shared = min(len(text), len(expected) - 1)
        text, expected = text[:shared], expected[:shared]
    return kind if text == expected else "WRONG text"


async def soak(
    url: str, pid: int, cases: list, requests: int, clients: int
) -> tuple[Counter, list]:
    rng, endings, megabytes = random.Random(1), Counter(), []
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    numbers = iter(range(1, requests + 1))

    async def client(http) -> None:
        for number in numbers:
            ending = await one_request(http, rng, *rng.choice(cases))
            endings[ending] += 1
            if number % (requests // 8) == 0:
                megabytes.append(sum(each.memory_info().rss for each in processes) / 1e6)
                print(f"{number} requests: {megabytes[-1]:.0f} MB", flush=True)

    async with session(url) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    return endings, megabytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--ranks", default="2")
    given = parser.parse_args()
    cases = make_cases(random.Random(0), min(CASES, given.requests // 10))
    # Too small for all clients at once, so that requests wait and pages change hands.
    options = ["--device", "cpu", "--ranks", given.ranks, "--cache-tokens", "768"]
    with serving("-m", "graphfence", "serve", MODEL, *options) as (url, server):
        began = time.perf_counter()
        endings, megabytes = asyncio.run(
            soak(url, server.pid, cases, given.requests, given.clients)
        )
        seconds = time.perf_counter() - began
        time.sleep(3)
        last = metrics(url)
    held = {
        name: last[name] for name in ("cache_used_tokens", "requests_running", "requests_waiting")
    }
    growth = megabytes[-1] - megabytes[1]
    print(f"{seconds:.0f} s: {dict(endings)}\nat the end: {held}, exit code {server.returncode}")
    print(f"{last['preemptions_total']:.0f} preemptions, {last['cache_hit_tokens_total']:.0f} hits")
    print(f"memory grew by {growth:.1f} MB after the first quarter")
    wrong = any(ending.startswith("WRONG") for ending in endings)
    return int(wrong or any(held.values()) or growth > GROWTH_MB or server.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
