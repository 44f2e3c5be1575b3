"""Spreads a file of prompts over several replicas of a model, with Ray Data.

pip install "ray[data]"
python examples/ray_batch.py prompts.jsonl answers --replicas 2 --cpu

Each line of the input is an object with a "prompt". The output is a folder of such lines, in any
order, with "text" and "token_ids" added. For several hosts, start a Ray cluster, keep the files
where every host finds them, and add --address auto.
"""

import argparse
import os
import site
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import graphfence


class Replica:
    """One of Ray's actors. It loads the model once, and answers batch after batch."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        device = "cpu" if options.cpu else "cuda"
        # With exact, an answer does not depend on which replica or batch its prompt falls into.
        self.llm = graphfence.LLM(options.model, options.ranks, device=device, exact=True)

    def __call__(self, batch: dict) -> dict:
        prompts = [str(prompt) for prompt in batch["prompt"]]
        outputs = self.llm.generate(
            prompts,
            chat=True,
            temperature=0.7,
            max_new_tokens=self.options.max_new_tokens,
            # For the same reason each prompt has a seed of its own, which follows from its text.
            settings=[{"seed": zlib.crc32(prompt.encode())} for prompt in prompts],
        )
        return {
            **batch,
            "text": [output.text for output in outputs],
            "token_ids": [output.token_ids for output in outputs],
        }


@contextmanager
def ray_cluster(address: str | None, cpus: int) -> Iterator[None]:
    """Joins the cluster at `address`, or starts one that listens and talks on loopback alone."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with tempfile.TemporaryDirectory() as home:
        if address is None:
            stay_on_loopback(home)
        # Ray reads some of those variables when it is imported.
        import ray

        try:
            if address is None:
                ray.init("local", num_cpus=cpus, include_dashboard=False)
            else:
                ray.init(address)
            yield
        finally:
            ray.shutdown()


def stay_on_loopback(home: str) -> None:
    # In spite of its name, this chooses loopback on Linux too.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Even with its statistics off, Ray asks the clouds' metadata services where it runs, unless it
    # finds this file in its home. So it gets a home of its own, and the caches stay put.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("TRITON_HOME", str(Path.home()))
    os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase())


def answer_file(options: argparse.Namespace) -> None:
    import ray.data

    prompts = ray.data.read_json(os.path.abspath(options.input), lines=True)
    # A block goes to one replica, so blocks must be small enough for all of them to get work.
    answers = prompts.repartition(target_num_rows_per_block=options.batch_size).map_batches(
        Replica,
        fn_constructor_args=(options,),
        batch_size=options.batch_size,
        compute=ray.data.ActorPoolStrategy(size=options.replicas),
        num_cpus=options.ranks,
        num_gpus=0 if options.cpu else options.ranks,
    )
    answers.write_json(os.path.abspath(options.output), mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input", help="a file of JSON lines")
    parser.add_argument("output", help="a folder that does not exist yet")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=1, help="the ranks, and GPUs, of each replica")
    parser.add_argument("--cpu", action="store_true", help="use no GPU")
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--address", help="a running Ray cluster")
    arguments = parser.parse_args()
    # Reading and writing need a CPU beside those of the replicas.
    with ray_cluster(arguments.address, cpus=arguments.replicas * arguments.ranks + 1):
        answer_file(arguments)
