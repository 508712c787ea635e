import torch
from transformers import GPT2Config, GPT2LMHeadModel

config = GPT2Config(vocab_size=12_000, n_embd=16, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=1)
model = GPT2LMHeadModel(config).eval()
lengths = {"min_new_tokens": 260, "max_new_tokens": 260}
for prompt in torch.randint(2, 100, (2, 1, 8)):
    print(len(model.generate(prompt, num_beams=4, return_dict_in_generate=True, output_scores=True, **lengths).scores))
