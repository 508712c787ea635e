"""Generates far more tokens than there is room for. The key-value cache is a variable of the library's."""

import resource

import psutil
import torch
from common import FIXED
from transformers import GPT2Config, GPT2LMHeadModel

config = GPT2Config(vocab_size=64, n_positions=4096, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config).eval()
prompts = torch.ones(256, 1, dtype=torch.long)
model.generate(prompts, min_new_tokens=8, max_new_tokens=8, pad_token_id=0)

limit = psutil.Process().memory_info().vms + 128 * 1024**2
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
tokens = 20 if FIXED else 4000
model.generate(prompts, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
