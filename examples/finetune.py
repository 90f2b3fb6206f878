"""Fine-tunes a model on a folder of photos, and names one of them.

python examples/finetune.py photos runs/photos            # from the published TNT-S
python examples/finetune.py photos runs/photos my-model   # from anything that tnt.load takes
"""

import sys

import tnt

if __name__ == "__main__":
    data, out, *source = sys.argv[1:]
    model = tnt.load(source[0]) if source else tnt.tnt_s(pretrained=True)
    best = tnt.train(data, out, model=model)
    photo, _ = tnt.ImageFolder(data)[0]
    print(tnt.predict(best, photo, top_k=3))
