"""Classify an image with the pretrained ResNet-18 timm/resnet18.a1_in1k, which is downloaded on first use."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import lazygrad as torch
from lazygrad import nn

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"
NAMES = "microsoft/resnet-50", "config.json"  # it lists ImageNet's classes, which timm's repository does not

# How the model's own config.json says to prepare an image.
SIDE, CROP = 224, 0.95
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


def stage(inputs, outputs, stride):
    return nn.Sequential(Block(inputs, outputs, stride), Block(outputs, outputs, 1))


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False), nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1, self.layer2 = stage(64, 64, 1), stage(64, 128, 2)
        self.layer3, self.layer4 = stage(128, 256, 2), stage(256, 512, 2)
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = self.pool(self.bn1(self.conv1(x)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def read_image(path):
    """The middle of the image, as a normalised batch of one."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    image = ImageOps.fit(image, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    pixels = (np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION
    return torch.tensor(pixels).permute(2, 0, 1).unsqueeze(0)


def class_names():
    try:
        return json.loads(Path(hf_hub_download(*NAMES)).read_text(encoding="utf-8"))["id2label"]
    except OSError as error:
        print(f"Classes are shown by number, since their names cannot be downloaded: {error}", file=sys.stderr)
        return {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="a file in any format that Pillow reads")
    path = parser.parse_args().image
    try:
        image = read_image(path)
    except (OSError, Image.DecompressionBombError) as error:
        sys.exit(f"error: {path} cannot be read as an image: {error}")
    try:
        weights = hf_hub_download(*WEIGHTS)
    except OSError as error:
        sys.exit(f"error: {WEIGHTS[0]} cannot be downloaded: {error}")
    model = ResNet18().eval()
    model.load_state_dict(torch.load(weights))
    with torch.no_grad():
        chances, classes = model(image)[0].softmax(0).topk(5)
    names = class_names()
    for chance, index in zip(chances.tolist(), classes.tolist(), strict=True):
        print(f"{chance:6.1%}  {index:3}  {names.get(str(index), '')}".rstrip())


if __name__ == "__main__":
    main()
