"""`from_torchrec`, beside the TorchRec model that it converts."""

import copy

import pytest
import torch
from helpers import VOCABULARY, assert_close, assert_equal, random_ids, random_offsets, refused

import sparseloom as sl

torchrec = pytest.importorskip("torchrec")
dlrm = pytest.importorskip("torchrec.models.dlrm")

# "b" is in two tables, so TorchRec renames its results.
USES = {"first": ["a", "b"], "second": ["c", "b"]}


def bags(uses=USES, dims=(4, 6), poolings=("SUM", "MEAN"), **options):
    configs = [
        torchrec.EmbeddingBagConfig(
            VOCABULARY, dim, name, feature_names=features, pooling=torchrec.PoolingType[pooling]
        )
        for (name, features), dim, pooling in zip(uses.items(), dims, poolings, strict=True)
    ]
    return torchrec.EmbeddingBagCollection(configs, **options)


def sequences(**options):
    configs = [torchrec.EmbeddingConfig(VOCABULARY, 4, n, feature_names=f) for n, f in USES.items()]
    return torchrec.EmbeddingCollection(configs, **options)


def for_dlrm():
    return bags({"first": ["a", "b"], "second": ["c"]}, (4, 4))


MODELS = {
    "DLRM": lambda: dlrm.DLRM(for_dlrm(), 3, [8, 4], [8, 1]),
    "DLRM_DCN": lambda: dlrm.DLRM_DCN(for_dlrm(), 3, [8, 4], [8, 1], 2, 3),
    "bags": bags,
    "weighted": lambda: bags(poolings=("SUM", "SUM"), is_weighted=True),
    "sequences": sequences,
    "sequences with ids": lambda: sequences(need_indices=True),
}


def keyed(size=5):
    offsets = random_offsets(4 * size)
    values, lengths = random_ids(int(offsets[-1])), offsets.diff().int()
    return torchrec.KeyedJaggedTensor(list("cxab"), values, torch.rand(len(values)), lengths)


def outputs(model, dense, batch):
    if isinstance(model, dlrm.DLRM):
        return {"logits": model(dense, batch)}
    if isinstance(found := model(batch), torchrec.KeyedTensor):
        return {**found.to_dict(), "all": found.values()}
    parts = ("values", "lengths", "weights_or_none")
    return {name + part: getattr(each, part)() for name, each in found.items() for part in parts}


@pytest.mark.parametrize("kind", MODELS)
def test_a_converted_model_gives_and_learns_what_torchrecs_does(kind):
    theirs = MODELS[kind]()
    ours = sl.from_torchrec(copy.deepcopy(theirs))
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (theirs, ours)]
    optimizers.append(sl.SparseSGD(ours, 0.05))
    for _ in range(20):
        dense, batch = torch.randn(5, 3), keyed()
        results = [outputs(each, dense, batch) for each in (ours, theirs)]
        assert_close(*results)
        assert list(results[0]) == list(results[1])
        for found in results:
            sum(e.sin().sum() for e in found.values() if getattr(e, "requires_grad", 0)).backward()
        for each in optimizers:
            each.step()
            each.zero_grad()


def test_a_deduplicated_batch_is_expanded_as_torchrec_does():
    theirs = bags({"first": ["a"], "second": ["b"]})
    batch = torchrec.KeyedJaggedTensor(
        ["a", "b"],
        random_ids(6),
        lengths=torch.tensor([2, 1, 3]),
        stride_per_key_per_rank=[[2], [1]],
        inverse_indices=(["a", "b"], torch.tensor([[1, 0, 1], [0, 0, 0]])),
    )
    assert_close(sl.from_torchrec(theirs)(batch).values(), theirs(batch).values())


def test_a_collection_used_twice_stays_one_and_equal_names_make_two_tables():
    shared = bags().requires_grad_(False).eval()
    model = sl.from_torchrec(torch.nn.ModuleList([shared, shared, bags()]))
    assert model[0] is model[1] and model[0].tables["a"] is not model[2].tables["a"]
    assert not model[0].training and not model[0].anchor.requires_grad
    assert [each.name for each in model[0].embedding_bag_configs()] == list(USES)


def test_tables_on_the_meta_device_start_empty_and_take_torchrecs_state_dict():
    theirs, ours = bags(), sl.from_torchrec(bags(device=torch.device("meta")))
    assert len(ours.tables["a"]) == 0
    assert 0 < ours.tables["a"].lookup([2**62]).abs().max() <= VOCABULARY**-0.5
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(batch := keyed()).values(), theirs(batch).values())


def test_a_converted_model_is_saved_and_loaded(tmp_path):
    first, second = (sl.from_torchrec(MODELS["DLRM"]()) for _ in range(2))
    sl.save_checkpoint(tmp_path, first)
    sl.load_checkpoint(tmp_path, second)
    inputs = torch.randn(5, 3), keyed()
    assert_equal(second(*inputs), first(*inputs))


def test_what_cannot_be_converted_is_left_whole():
    class Own(torchrec.EmbeddingBagCollection):
        def forward(self, features):
            return super().forward(features).values()

    partly_frozen = bags()
    partly_frozen.embedding_bags["first"].requires_grad_(False)
    own = Own(bags().embedding_bag_configs())
    for module, message in [(own, "forward of its own"), (partly_frozen, "split it in two")]:
        model = torch.nn.ModuleList([bags(), module])
        with refused(message):
            sl.from_torchrec(model)
        assert type(model[0]) is torchrec.EmbeddingBagCollection
    with refused("found no EmbeddingBagCollection"):
        sl.from_torchrec(torch.nn.Linear(1, 1))


def test_what_a_conversion_would_lose_is_refused():
    tied, hooked, extended = (
        torch.nn.Sequential(sequences(), torch.nn.Linear(4, 30)),
        bags(),
        bags(),
    )
    tied[1].weight = tied[0].embeddings["first"].weight
    hooked.register_forward_hook(lambda *_: None)
    extended.scale = torch.nn.Parameter(torch.ones(1))
    for module, message in [(tied, "1.weight' is tied"), (hooked, "hooks"), (extended, "beside")]:
        model = torch.nn.ModuleDict({"fit": bags(), "unfit": module})
        before, random_state = list(model.modules()), torch.get_rng_state()
        with refused(message), sl.profile() as profile:
            sl.from_torchrec(model)
        assert "TablePut" not in str(profile)
        assert list(model.modules()) == before
        assert_equal(torch.get_rng_state(), random_state)  # each new table draws a seed
    with sl.profile() as profile:
        sl.from_torchrec(bags())
    assert "TablePut" in str(profile)
    config = torchrec.EmbeddingBagConfig(3, 4, "t", weight_init_min=0.0, feature_names=["a"])
    with pytest.warns(RuntimeWarning, match="not as its config says"):
        sl.from_torchrec(torchrec.EmbeddingBagCollection([config], device=torch.device("meta")))


def test_padding_and_the_weights_own_dtype_are_kept():
    theirs, batch = bags().half(), keyed(50)
    theirs.embedding_bags["second"].padding_idx = 3
    ours = sl.from_torchrec(theirs)
    assert_equal(ours.tables["c"].items()[1], theirs.embedding_bags["second"].weight.float())
    assert_close(ours(batch).values(), theirs.float()(batch).values())
