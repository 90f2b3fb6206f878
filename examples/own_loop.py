"""TNT in a training loop of your own.

python examples/own_loop.py photos/train runs/own-loop
"""

import sys
from functools import partial

import torch
from torch.utils.data import DataLoader

import tnt

if __name__ == "__main__":
    folder, out = sys.argv[1:]
    data = tnt.ImageFolder(folder)
    model = tnt.tnt_nano(class_names=data.classes)
    data.transform = partial(tnt.preprocess, model.config)
    optimizer = torch.optim.AdamW(model.parameter_groups(lr=1e-3, weight_decay=0.05))
    for epoch in range(3):
        for images, labels in DataLoader(data, batch_size=32, shuffle=True):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
    tnt.save(model, out)
