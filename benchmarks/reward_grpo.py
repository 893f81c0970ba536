"""What a real policy does with the reward: GRPO on nanoGPT's character model, through TRL.

    python benchmarks/reward_grpo.py NANOGPT WORK [--beta B]

Run `reward_quality.py DATA WORK easy` first; this uses its dataset and reward model.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import rewardcli
from rewardcli.dataset.reader import open_dataset
from rewardcli.models.loading import open_model

PROMPT, COMPLETION, STEPS = 16, 48, 200
END = "$"  # TRL needs an end-of-text token, and this one occurs once in the corpus


def as_transformers(checkpoint, alphabet):
    spec, end = checkpoint.spec, alphabet.index(END)
    config = GPT2Config(
        vocab_size=spec.vocab_size,
        n_positions=spec.context,
        n_embd=spec.width,
        n_layer=spec.layers,
        n_head=spec.heads,
        activation_function="gelu",
        bos_token_id=end,
        eos_token_id=end,
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    )
    policy = GPT2LMHeadModel(config)
    weights = {
        k: w.T if w.ndim == 2 and k[:2] == "h." else w for k, w in checkpoint.weights.items()
    }
    policy.transformer.load_state_dict(weights, strict=False)  # absent biases stay at zero
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.decoder = tokenizers.decoders.Fuse()
    return policy, PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, pad_token=END)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanogpt", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--beta", type=float, default=0.0, help="the weight of the KL term")
    args = parser.parse_args()

    data = open_dataset(args.work / "data-easy")
    checkpoint = open_model(args.nanogpt / "out-shakespeare-char")
    policy, tokenizer = as_transformers(checkpoint, data.tokenization.options["vocabulary"])
    reward = rewardcli.reward_function(args.work / "reward-easy", tokenizer)
    prompts = data.split("train").natural.map()[:, :PROMPT].tolist()
    natural = torch.tensor(data.split("val").natural.map()[::8].astype(np.int64))

    def report(name, rows):
        rewards = reward(prompt_ids=rows[:, :PROMPT], completion_ids=rows[:, PROMPT:])
        print(f"{name}: mean reward {np.mean(rewards):.2f}")
        print(*(f"  {tokenizer.decode(row[PROMPT:])!r}" for row in rows[:4]), sep="\n", flush=True)

    def sample(model):
        torch.manual_seed(0)
        ids = natural[:, :PROMPT]
        settings = {"do_sample": True, "top_k": 0, "max_new_tokens": COMPLETION}
        return model.eval().generate(ids, attention_mask=torch.ones_like(ids), **settings)

    report("the corpus", natural)
    report("the base model", sample(policy))
    with tempfile.TemporaryDirectory() as folder:
        policy.save_pretrained(folder)  # TRL loads the KL term's reference model from a path
        trainer = GRPOTrainer(
            model=folder,
            processing_class=tokenizer,
            reward_funcs=reward,
            train_dataset=Dataset.from_dict(
                {"prompt": [tokenizer.decode(ids) for ids in prompts], "prompt_ids": prompts}
            ),
            args=GRPOConfig(
                output_dir=folder,
                max_steps=STEPS,
                per_device_train_batch_size=32,
                max_completion_length=COMPLETION,
                learning_rate=2e-4,
                beta=args.beta,
                logging_strategy="no",
                save_strategy="no",
                use_cpu=True,
                bf16=False,
            ),
        )
        trainer.train()
    report(f"after {STEPS} steps with beta {args.beta}", sample(trainer.model))


if __name__ == "__main__":
    main()
