"""Keys in another order than the example's give the model's result, or an error."""

import pytest
import torch

import sparseloom as sl


class Using(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.table, self.run = sl.Embedding(4, init_scale=1), run

    def forward(self, batch):
        return self.run(self.table, batch)


def by_name(keys):
    return {key: torch.randint(50, (3,)) for key in keys}


@pytest.mark.parametrize(
    "run",
    [
        lambda table, batch: torch.cat([table(each) for each in batch.values()], 1),
        lambda table, batch: table(list(batch.values())[2]),
    ],
)
def test_a_model_that_reads_the_order_refuses_another(run, tmp_path):
    model, batch = Using(run), by_name("abc")
    sl.export(model, dict.fromkeys("abc", torch.zeros(2, dtype=torch.int64)), tmp_path)
    loaded = sl.load_model(tmp_path)
    torch.testing.assert_close(loaded(batch), model(batch))
    with pytest.raises(sl.InvalidArgumentError, match=r"in the order \['a', 'b', 'c'\]"):
        loaded(by_name("acb"))


def test_a_model_that_only_loops_over_its_keys_takes_any_order(tmp_path):
    model = Using(lambda table, batch: {key: table(each) for key, each in batch.items()})
    sl.export(model, by_name("abc"), tmp_path)
    batch = by_name("cab")
    torch.testing.assert_close(sl.load_model(tmp_path)(batch), model(batch))


def test_a_keyed_batch_that_is_read_by_place_refuses_another_order(tmp_path):
    torchrec = pytest.importorskip("torchrec")
    lengths = torch.tensor([1, 0, 2, 3])
    batch = torchrec.KeyedJaggedTensor(["a", "b"], torch.arange(6), lengths=lengths)
    sl.export(Using(lambda _, batch: batch.lengths().view(2, -1).T), batch, tmp_path)
    loaded = sl.load_model(tmp_path)
    assert loaded(batch).tolist() == [[1, 2], [0, 3]]
    with pytest.raises(sl.InvalidArgumentError, match="in the order"):
        loaded(batch.permute([1, 0]))
