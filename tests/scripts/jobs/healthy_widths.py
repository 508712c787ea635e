from common import mlp, trained

for width in range(256, 2049, 256):
    model = trained(mlp(width), steps=30)
