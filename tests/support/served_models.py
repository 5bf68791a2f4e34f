"""A model whose every export gives other answers, in its dense part and in its rows."""

import json

import torch
from torch import nn

import sparseloom as sl

IDS = torch.arange(-30, 330).view(-1, 2)


class Scorer(nn.Module):
    def __init__(self, rows=300, **options):
        super().__init__()
        self.features = sl.EmbeddingCollection(["user", "item"], 8, init_scale=0.5, **options)
        self.head = nn.Linear(16, 1)
        self.scale = 1.0
        for table in self.features.tables.values():
            table.put(torch.arange(rows), torch.randn(rows, 8))

    def forward(self, ids):
        return self.head(self.features(ids).flatten(1)).squeeze(1) * self.scale

    def change(self, count=6):
        """Updates, creates and erases rows, and moves the dense weights."""
        for table in self.features.tables.values():
            table.update(torch.randint(-20, 320, (count,)), torch.randn(count, 8), lr=1.0)
            table.erase(torch.randint(-20, 320, (count // 3,)))
        with torch.no_grad():
            self.head.weight += torch.randn(1, 16) / 10
        return self

    def publish(self, folder, incremental=True, **options):
        """Returns the answers of that version."""
        sl.export(self, IDS[:4], folder, incremental=incremental, **options)
        with torch.no_grad():
            return self(IDS)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def deltas_of(folder):
    return manifest_of(folder).get("deltas", [])


def flip_byte(path, place):
    with path.open("r+b") as file:
        file.seek(place, 0 if place >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))
