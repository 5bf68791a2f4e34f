"""Trains a two-tower recommender on string ids, and retrieves items for users it has never seen.

    python examples/two_tower.py

One tower reads a user's history and the other an item. Both use the same table of items, which also
counts them and finds the best ones.
"""

import math

import torch
import torch.nn.functional as F

import sparseloom as sl

GENRES, ITEMS_PER_GENRE = 25, 40
POPULARITY = 1 / torch.arange(1.0, ITEMS_PER_GENRE + 1)
CATALOGUE = sl.hash_ids([f"film {number}" for number in range(GENRES * ITEMS_PER_GENRE)])


class TwoTowers(torch.nn.Module):
    def __init__(self, dim=32):
        super().__init__()
        self.item = sl.Embedding(dim, count=True)
        self.history = sl.EmbeddingBag(dim, mode="mean", table=self.item.table)
        self.user_layer = torch.nn.Linear(dim, dim, bias=False)

    def forward(self, history, offsets):
        return F.normalize(self.user_layer(self.history(history, offsets)))

    def loss(self, history, offsets, items, corrects):
        """The other users' items in the batch serve as negatives."""
        scores = 10 * self(history, offsets) @ F.normalize(self.item(items)).T
        if corrects:
            # A popular item is a negative more often, which would teach the model to avoid it.
            logarithms = self.item.table.log_probabilities(items, power=1)
            # An item that has not been counted yet has come once, in this batch.
            scores = scores - logarithms.nan_to_num(neginf=-math.log(len(items)))
            # Another user's copy of the right item is no negative.
            is_copy = (items[:, None] == items).fill_diagonal_(False)
            scores = scores.masked_fill(is_copy, -math.inf)
        return F.cross_entropy(scores, torch.arange(len(items)))


def make_users(count):
    """Each user keeps to one genre. Returns ragged histories and the item that came next."""
    genres, lengths = torch.randint(GENRES, (count,)), torch.randint(1, 8, (count,))

    def pick(genres):
        ranks = torch.multinomial(POPULARITY, len(genres), replacement=True)
        return CATALOGUE[genres * ITEMS_PER_GENRE + ranks]

    return pick(genres.repeat_interleave(lengths)), lengths.cumsum(0) - lengths, pick(genres)


def train(corrects):
    model = TwoTowers()
    dense, sparse = torch.optim.Adam(model.parameters()), sl.SparseAdagrad(model, lr=0.05)
    for _ in range(200):
        model.zero_grad()
        model.loss(*make_users(256), corrects).backward()
        dense.step()
        sparse.step()
    return model


@torch.no_grad()
def recall(model, history, offsets, wanted, k=10):
    """How often the next item is among the k best of the whole table."""
    best = model.item.table.topk(model(history, offsets), k, metric="cosine")[1]
    return (best == wanted[:, None]).any(1).float().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    held_out = make_users(1000)
    print(f"Recall at 10 without correction: {recall(train(False), *held_out):.3f}")
    print(f"Recall at 10 with correction: {recall(model := train(True), *held_out):.3f}")
    print(f"Rows in the table: {len(model.item.table)}")
