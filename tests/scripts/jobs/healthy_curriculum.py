import torch

model = torch.nn.Sequential(torch.nn.Embedding(1000, 16), torch.nn.Linear(16, 1000))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(240):
    tokens = torch.randint(1000, (4, 8 + step // 2))
    logits = model(tokens)
    optimizer.zero_grad()
    logits.mean().backward()
    optimizer.step()
