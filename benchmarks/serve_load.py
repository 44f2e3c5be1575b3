"""What HTTP costs: `graphfence serve` beside `LLM`, and the delays that its clients see.

    python benchmarks/serve_load.py random:8b
    python benchmarks/serve_load.py random:8b --who serve,fp8,transformers --json load.json
    python benchmarks/serve_load.py random:micro --requests 16 --clients 1,8 --seconds 3

Every request is streamed, greedy, and has fresh tokens. Rates are new tokens over the wall time.
`fp8` is our server with fp8 weights, activations and cache. `plot_load.py` draws the JSON file.
`transformers serve` runs with continuous batching, on a copy of the weights in a temporary folder.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from serve_client import events, metrics, serving, session

from graphfence import LLM
from graphfence.bench.hugging_face import transformers_model
from graphfence.bench.mixed import MixedLoad
from graphfence.inference.checkpoints.checkpoint import open_checkpoint

# Prompt and new tokens.
SINGLE, SINGLE_RUNS = (128, 256), 5
# Of each client's requests. Lengths vary, so that clients do not move in step.
CLIENT_PROMPT, CLIENT_NEW = 256, (64, 192)
# In every model's vocabulary.
TOKENS = range(1000)
OUR_SERVERS = {
    "serve": (),
    "fp8": ("--weights", "fp8", "--activations", "fp8", "--kv-cache-dtype", "fp8"),
}

Job = tuple[list[int], int]


def singles() -> list[Job]:
    """The first one warms up."""
    rng = random.Random(2)
    return [(rng.choices(TOKENS, k=SINGLE[0]), SINGLE[1]) for _ in range(SINGLE_RUNS + 1)]


def mixed(count: int) -> list[Job]:
    return list(zip(*MixedLoad(count).draw(len(TOKENS)), strict=True))


def measure_llm(given: argparse.Namespace) -> None:
    def rate(jobs: list[Job]) -> float:
        began = time.perf_counter()
        outputs = llm.generate(
            [prompt for prompt, _ in jobs],
            settings=[{"max_new_tokens": new} for _, new in jobs],
            temperature=0,
            ignore_eos=True,
        )
        return sum(len(out.token_ids) for out in outputs) / (time.perf_counter() - began)

    with LLM(given.model) as llm:
        if "single" in given.parts:
            show("LLM", "batch 1", statistics.median([rate([job]) for job in singles()][1:]))
        if "mixed" in given.parts:
            rate(list(zip(*MixedLoad(given.requests).draining(len(TOKENS)), strict=True)))
            show("LLM", "mixed load", rate(mixed(given.requests)))


@dataclass
class Seen:
    tokens: int = 0
    first: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)


@dataclass
class Client:
    who: str
    model: str
    http: object
    # One for each count of clients, for `plot_load.py`.
    points: list[dict] = field(default_factory=list)

    async def stream(self, job: Job, seen: Seen) -> None:
        prompt, new = job
        body = {"model": self.model, "max_tokens": new, "temperature": 0, "stream": True}
        if self.who == "transformers":
            body["prompt"] = " ".join(f"t{token}" for token in prompt)
        else:
            usage = {"continuous_usage_stats": True}
            body |= {"prompt": prompt, "ignore_eos": True, "stream_options": usage}
        count, last = 0, time.perf_counter()
        async with self.http.post("/v1/completions", json=body) as response:
            async for event in events(response):
                total = (event.get("usage") or {}).get("completion_tokens", count + 1)
                if total > count:
                    now = time.perf_counter()
                    (seen.gaps if count else seen.first).append(now - last)
                    seen.tokens += total - count
                    count, last = total, now
        # transformers may end a token early. Rates count what came.
        if count != new and self.who != "transformers":
            raise RuntimeError(f"{count} tokens came, not {new}")

    async def rate(self, jobs: list[Job], most_seconds: float) -> tuple[float, str]:
        seen, began, note = Seen(), time.perf_counter(), ""
        try:
            async with asyncio.timeout(most_seconds):
                await asyncio.gather(*(self.stream(job, seen) for job in jobs))
        except TimeoutError:
            note = f"in its first {most_seconds:.0f} s: it did not finish"
        rate = seen.tokens / (time.perf_counter() - began)
        return rate, note or f"{seen.tokens / len(seen.first + seen.gaps):.2f} tokens a chunk"

    async def delays(self, clients: int, seconds: float) -> tuple[float, str]:
        """Clients arrive over the first quarter, and each sends one request after another."""
        seen, rng = Seen(), random.Random(100 + clients)

        async def client(place: int) -> None:
            await asyncio.sleep(seconds / 4 * place / clients)
            while time.perf_counter() - began < seconds:
                prompt = rng.choices(TOKENS, k=CLIENT_PROMPT)
                await self.stream((prompt, rng.randint(*CLIENT_NEW)), seen)

        began = time.perf_counter()
        with suppress(TimeoutError):
            async with asyncio.timeout(4 * seconds):
                await asyncio.gather(*map(client, range(clients)))
        note = f"first token {spread(seen.first)} of {len(seen.first)}, gap {spread(seen.gaps)}"
        rate = seen.tokens / (time.perf_counter() - began)
        if seen.gaps:
            gap_ms = 1000 * statistics.median(seen.gaps)
            self.points.append({"clients": clients, "tokens_per_second": rate, "gap_ms": gap_ms})
        return rate, note


def spread(seconds: list[float]) -> str:
    if not (ordered := sorted(seconds)):
        return "none"
    median, slow = (1000 * ordered[int(share * len(ordered))] for share in (0.5, 0.99))
    return f"{median:.1f} / {slow:.1f} ms"


async def measure_server(
    who: str, model: str, url: str, pid: int, given: argparse.Namespace
) -> list[dict]:
    processes = {"server": psutil.Process(pid), "client": psutil.Process()}

    async def timed(what: str, measuring) -> None:
        for process in processes.values():
            process.cpu_percent()
        rate, note = await measuring
        load = ", ".join(f"{name} {each.cpu_percent():.0f}%" for name, each in processes.items())
        show(who, what, rate, f"{note}; CPU: {load}")

    async with session(url) as http:
        client = Client(who, model, http)
        first, *others = singles()
        await client.rate([first], given.limit)
        if "single" in given.parts:
            rates = [(await client.rate([job], given.limit))[0] for job in others]
            show(who, "batch 1", statistics.median(rates))
        if "clients" in given.parts:
            for count in map(int, given.clients):
                await timed(f"{count} clients", client.delays(count, given.seconds))
        if "mixed" in given.parts:
            await timed("mixed load", client.rate(mixed(given.requests), given.limit))
    return client.points


def save_for_transformers(model: str, folder: str) -> None:
    """With a tokenizer in which token 7 is the word t7, and no end token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    checkpoint = open_checkpoint(model)
    where = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    peer = transformers_model(checkpoint, *where)
    peer.config.eos_token_id = peer.generation_config.eos_token_id = None
    peer.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(checkpoint.spec.vocabulary)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def show(who: str, what: str, rate: float, note: str = "") -> None:
    print(f"{who:13}{what:13}{rate:9.1f} tokens/s  {note}", flush=True)


def apart(function, *arguments) -> None:
    """In a process of its own, which gives the GPU's memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def main() -> None:
    def names(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--who", type=names, default="llm,serve", help="and fp8, transformers")
    parser.add_argument("--parts", type=names, default="single,clients,mixed")
    parser.add_argument("--requests", type=int, default=512, help="of the mixed load")
    parser.add_argument("--clients", type=names, default="1,32,256")
    parser.add_argument("--seconds", type=float, default=8, help="for each count of clients")
    parser.add_argument("--limit", type=float, default=60, help="seconds for the mixed load")
    parser.add_argument("--json", type=Path, help="gets the rate and delay for each client count")
    given, curves = parser.parse_args(), {}
    # A collection that walked PyTorch here would count as the server's delay.
    gc.freeze()
    print("Delays are the median / the 99th percentile.", flush=True)
    if "llm" in given.who:
        apart(measure_llm, given)
    for who in (each for each in given.who if each in OUR_SERVERS):
        began = time.perf_counter()
        with serving("-m", "graphfence", "serve", given.model, *OUR_SERVERS[who]) as (url, server):
            print(f"healthy after {time.perf_counter() - began:.0f} s", flush=True)
            curves[who] = asyncio.run(measure_server(who, given.model, url, server.pid, given))
            last = metrics(url)
            print({name: last[f"{name}_total"] for name in ("cache_hit_tokens", "preemptions")})
    if "transformers" in given.who:
        with tempfile.TemporaryDirectory() as folder:
            apart(save_for_transformers, given.model, folder)
            command = ["-m", "transformers.cli.transformers", "serve", folder]
            options = ["--continuous-batching", "--log-level", "error"]
            if not torch.cuda.is_available():
                # Left to itself it fills most of the memory, which on a host gets it killed.
                options += ["--cb-max-memory-percent", "0.05"]
            with serving(*command, *options, stdout=subprocess.DEVNULL) as (url, server):
                measuring = measure_server("transformers", folder, url, server.pid, given)
                curves["transformers"] = asyncio.run(measuring)
    if given.json:
        hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
        given.json.write_text(json.dumps({"model": given.model, "hardware": hardware, **curves}))


if __name__ == "__main__":
    main()
