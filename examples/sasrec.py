"""Trains SASRec, a transformer that predicts a user's next item, and prints HR@10 and NDCG@10.

    python examples/sasrec.py Beauty.txt.gz

The file has a line for each user: a name, and then the items in the order of time. A user's last
item is the test, and the one before it chooses the epoch. The program has no list of items: the
table supplies the negatives with `sample`, and ranks all of its rows with `topk`.
"""

import argparse
import copy
import fileinput
import random

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import sparseloom as sl

PADDING = 0
# Each is a flag. They were chosen on the validation items of Beauty.
DEFAULTS = {
    "epochs": 30,
    "dim": 128,
    "layers": 1,
    "length": 20,
    "batch": 1024,  # items to predict
    "negatives": 512,
    "power": 0.5,
    "temperature": 0.1,
    "dropout": 0.5,
    "inner-dropout": 0.2,
    "lr": 0.002,
    "seed": 0,
}


class SASRec(torch.nn.Module):
    def __init__(self, options):
        super().__init__()
        dim, self.length = options.dim, options.length
        self.items = sl.Embedding(dim, padding_id=PADDING, count=True, init_scale=0.02)
        self.positions = torch.nn.Parameter(0.02 * torch.randn(self.length, dim))
        self.entry = torch.nn.Sequential(torch.nn.LayerNorm(dim), torch.nn.Dropout(options.dropout))
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(
                dim, 2, dim, options.inner_dropout, "gelu", batch_first=True
            )
            for _ in range(options.layers)
        )

    def forward(self, ids):
        """For each place, the direction in which the next item should lie."""
        length = ids.shape[1]
        states = self.entry(self.items(ids) + self.positions[:length])
        # The padding comes last, so this mask hides it too.
        mask = torch.nn.Transformer.generate_square_subsequent_mask(length)
        for layer in self.layers:
            states = layer(states, mask, is_causal=True)
        return F.normalize(states, dim=-1)


def read(path):
    with fileinput.input(path, openhook=fileinput.hook_compressed, encoding="utf-8") as lines:
        users = [sl.hash_ids(items) for line in lines if len(items := line.split()[1:]) > 3]
    if not users:
        raise SystemExit(f"no line of {path} has a user and four items")
    return users


def padded(lists):
    return pad_sequence(lists, batch_first=True, padding_value=PADDING)


def training_batches(users, length, size):
    """Windows over each user's past, in batches of about one length, which need little padding."""
    ends = [(ids, end) for ids in users for end in range(len(ids) - 2, 1, -length)]
    windows = [ids[max(end - length - 1, 0) : end] for ids, end in ends]
    windows.sort(key=lambda ids: len(ids) * random.uniform(0.7, 1.3))
    batches, places = [[]], 0
    for ids in windows:
        if places >= size:
            batches, places = [*batches, []], 0
        batches[-1].append(ids)
        places += len(ids) - 1
    return map(padded, random.sample(batches, len(batches)))


def sampled_softmax(model, ids, options):
    is_item, table = ids[:, 1:] != PADDING, model.items.table
    queries, targets = model(ids[:, :-1])[is_item] / options.temperature, ids[:, 1:][is_item]
    if len(table):
        others, logarithms = table.sample(options.negatives, power=options.power)
    else:  # before the first step, the batch has the only items that are known
        others, logarithms = targets, -torch.tensor(float(len(targets))).log()
    right = (queries * F.normalize(model.items(targets))).sum(1, keepdim=True)
    # Each negative stands for as many items as it was unlikely to be drawn.
    correction = logarithms + torch.tensor(float(len(others))).log()
    wrong = torch.addmm(-correction, queries, F.normalize(model.items(others)).T)
    wrong = wrong.masked_fill_(targets[:, None] == others, -torch.inf)
    return -torch.cat([right, wrong], 1).log_softmax(1)[:, 0].mean()


@torch.no_grad()
def evaluate(model, users, place):
    """HR@10 and NDCG@10 of each user's item at this place, among all that the user has not seen."""
    model.eval()
    users, hits = sorted(users, key=len), []
    for start in range(0, len(users), 1024):
        some = users[start : start + 1024]
        seen = [ids[:place] for ids in some]
        recent = [ids[-model.length :] for ids in seen]
        queries = model(padded(recent))[range(len(some)), [len(ids) - 1 for ids in recent]]
        best = model.items.table.topk(queries, 10, metric="cosine", exclude=seen)[1]
        hits.append(best == torch.stack([ids[place] for ids in some])[:, None])
    shares = torch.cat(hits).float().mean(0)
    return shares.sum().item(), (shares / torch.arange(2, 12).log2()).sum().item()


def main(options):
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    users, model = read(options.file), SASRec(options)
    dense, sparse = (
        torch.optim.Adam(model.parameters(), options.lr),
        sl.SparseAdam(model, options.lr),
    )
    optimizer = sl.CombinedOptimizer(dense, sparse)
    average = sl.AveragedModel(model, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))
    best, best_score = None, -1.0
    for epoch in range(1, options.epochs + 1):
        for number, ids in enumerate(training_batches(users, options.length, options.batch)):
            optimizer.zero_grad()
            sampled_softmax(model, ids, options).backward()
            optimizer.step()
            if number % 32 == 0:
                average.update_parameters(model)
        if epoch % 2 == 0 or epoch == options.epochs:
            score = evaluate(average.module, users, -2)[1]
            print(f"Epoch {epoch}: validation NDCG@10 {score:.4f}", flush=True)
            if score > best_score:
                best, best_score = copy.deepcopy(average.module), score
    print("Test HR@10 {:.4f}, NDCG@10 {:.4f}".format(*evaluate(best, users, -1)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file")
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    main(parser.parse_args())
