"""Teaches a model to answer briefly, with TRL's GRPOTrainer and with rollouts from graphfence.

pip install trl
torchrun --standalone --nproc-per-node 2 examples/grpo.py

The same ranks train, each on its own share of a batch, and then generate together, each with its
own shard of the model. The engine sleeps while they train.
"""

import argparse
import os
import tempfile

# TRL would report each run to the hub. This is read when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import graphfence


def brevity(completion_ids: list[list[int]], **_: object) -> list[float]:
    """The reward."""
    return [-float(len(tokens)) for tokens in completion_ids]


class Rollouts:
    """The trainer's `rollout_func`. Each rank calls it with its own prompts."""

    def __init__(self, llm: graphfence.LLM) -> None:
        self.llm, self.calls = llm, 0
        llm.sleep()

    def __call__(self, prompts: list[list[dict]], trainer: GRPOTrainer) -> dict[str, list]:
        accelerator, config = trainer.accelerator, trainer.args
        # Every rank must give the engine the same call, so each gets the prompts of all.
        own = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)
        rows = [torch.tensor(tokens, device=accelerator.device) for tokens in own["input_ids"]]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        padded = accelerator.gather(accelerator.pad_across_processes(padded, dim=1, pad_index=-1))
        everyone = [row[row >= 0].tolist() for row in padded]

        self.llm.wake()
        self.llm.update_weights(accelerator.unwrap_model(trainer.model).state_dict())
        self.calls += 1
        outputs = self.llm.generate(
            everyone,
            max_new_tokens=config.max_completion_length,
            temperature=config.temperature,
            # The trainer takes the policy to be the whole distribution, so turn off any cut or
            # penalty in the checkpoint's generation config.
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            repetition_penalty=1.0,
            logprobs=0,
            logprobs_mode="processed",
            seed=config.seed + self.calls,
        )
        self.llm.sleep()

        first = accelerator.process_index * len(prompts)
        outputs = outputs[first : first + len(prompts)]
        return {
            "prompt_ids": [output.prompt_ids for output in outputs],
            "completion_ids": [output.token_ids for output in outputs],
            "logprobs": [output.logprobs for output in outputs],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    options = parser.parse_args()

    # GRPO learns from the differences within a group, so some answers must end before the limit.
    countries = ("France", "Peru", "Japan", "Kenya", "Norway", "Egypt", "Chile", "Spain")
    questions = [f"What is the capital of {country}?" for country in countries]
    prompts = [[{"role": "user", "content": question}] for question in questions]
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        # This joins the ranks in a process group. The LLM comes after, and spans all of them.
        config = GRPOConfig(
            output_dir=folder,
            max_steps=options.steps,
            learning_rate=options.learning_rate,
            per_device_train_batch_size=8,
            num_generations=8,
            max_completion_length=32,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            gradient_checkpointing=False,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        with graphfence.LLM(options.model) as llm:
            trainer = GRPOTrainer(
                model=options.model,
                reward_funcs=brevity,
                args=config,
                train_dataset=Dataset.from_dict({"prompt": prompts}),
                rollout_func=Rollouts(llm),
            )
            trainer.train()
    if trainer.accelerator.is_main_process:
        rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
        print("mean reward by step:", *(f"{reward:.1f}" for reward in rewards))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
