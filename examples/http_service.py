"""An HTTP service whose workers share one mapped model, and follow the job that trains it.

    pip install fastapi uvicorn
    python examples/http_service.py ranker &  # wait for its first line
    MODEL=ranker uvicorn --app-dir examples http_service:app --workers 2
    curl localhost:8000/score --json '{"ids": [[7, 42]]}'

The first command trains until it is stopped, and exports every second. The folder is all that the
job and the service share, so either may restart without the other.
"""

import contextlib
import itertools
import os
import sys
import time
from typing import Annotated

import torch
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field

import sparseloom as sl

USERS, ITEMS = 100_000, 1000


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = sl.EmbeddingCollection(["user", "item"], dim=16)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
        )

    def forward(self, ids):
        return self.head(self.features(ids).flatten(1)).squeeze(1)


def train(folder):
    model, exported_at = Ranker(), -float("inf")
    optimizer = sl.CombinedOptimizer(
        torch.optim.Adam(model.parameters()), sl.SparseAdagrad(model, lr=0.1)
    )
    for step in itertools.count():
        ids = torch.stack([torch.randint(USERS, (256,)), torch.randint(ITEMS, (256,))], 1)
        if time.monotonic() > exported_at + 1:
            sl.export(model, ids, folder, incremental=True)
            exported_at = time.monotonic()
            print(f"Exported step {step}", flush=True)
        clicks = (ids[:, 1] % 2 == 0).float()  # everybody likes the even items
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(ids), clicks).backward()
        optimizer.step()


@contextlib.asynccontextmanager
async def lifespan(app):
    torch.set_num_threads(1)  # there is a worker for each core
    app.state.model = sl.load_model(os.environ["MODEL"], mmap=True, follow=0.2)
    yield


app = FastAPI(lifespan=lifespan)


class Request(BaseModel):
    ids: list[list[Annotated[int, Field(ge=-(2**63), lt=2**63)]]]


# A call is so short that handing it to another thread would take longer.
@app.post("/score")
async def score(request: Request):
    try:
        return {"scores": app.state.model(torch.tensor(request.ids)).sigmoid().tolist()}
    except ValueError as error:
        raise HTTPException(422, str(error)) from error


@app.get("/health")
async def health():
    error = app.state.model.refresh_error
    return {"version": app.state.model.version, "refresh_error": error and str(error)}


if __name__ == "__main__":
    train(sys.argv[1])
