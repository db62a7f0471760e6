import re
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_pcaug as pcaug
from lightning_pcaug.structures.adapters import convert_to_clouds
from tests.structures import pyg


def drop_half(data):
    return pcaug.corrupt(data, "drop_global", 3)


def make_graph(size):
    rows = torch.arange(size)
    return pyg.Data(
        pos=torch.randn(size, 3), x=rows[:, None], y=torch.tensor([size]), name=str(size)
    )


def test_a_misaligned_array_is_copied_before_a_kernel_reads_it():
    xyz = np.frombuffer(bytearray(1 + 12 * 20), np.float32, offset=1).reshape(20, 3)
    assert not xyz.flags.aligned
    assert convert_to_clouds(xyz).clouds.points.data_ptr() % 4 == 0


def test_a_dict_keeps_its_type_its_other_entries_and_their_dtypes():
    rows = np.arange(20)
    sample = OrderedDict(
        coord=np.random.default_rng(0).random((20, 3))[::-1],
        row=rows.astype(">u2"),
        text=rows.astype(str),
        is_even=rows % 2 == 0,
        name="room",
        pose=np.eye(4),
    )
    result = drop_half(sample)
    assert type(result) is OrderedDict
    assert list(result) == list(sample)
    assert result["row"].dtype == np.uint16
    assert np.array_equal(result["coord"], sample["coord"][result["row"]])
    assert np.array_equal(result["text"].astype(int), result["row"])
    assert np.array_equal(result["is_even"], result["row"] % 2 == 0)
    assert result["pose"] is sample["pose"]
    assert len(sample["row"]) == 2 * len(result["row"])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int16, np.float16, bool])
@pytest.mark.parametrize("shape", [(2, 20), (40,)])
def test_fields_of_any_dtype_follow_their_points(dtype, shape):
    coord = np.random.default_rng(0).random((*shape, 3))
    batch = {"coord": coord, "flag": (coord[..., 0] > 0.5).astype(dtype)}
    batch |= {"offset": np.array([15, 40])} if len(shape) == 1 else {}
    result = drop_half(pcaug.Compose([pcaug.PointDropout(), pcaug.PointCutMix(p=1)])(batch))
    assert result["flag"].dtype == dtype
    assert np.array_equal(result["flag"], result["coord"][..., 0] > 0.5)


def test_a_pointcept_dict_has_z_up():
    coord = torch.randn(10, 3)
    assert torch.equal(pcaug.RotateUp()({"coord": coord})["coord"][:, 2], coord[:, 2])


def test_pointcept_keeps_its_labels_from_before_sampling():
    coord, segment = np.random.default_rng(0).random((20, 3)), np.arange(20)
    sample = {"coord": coord, "segment": segment, "origin_coord": coord, "origin_segment": segment}
    result = drop_half(sample)
    assert result["origin_segment"] is segment
    assert result["origin_coord"] is coord
    result = drop_half(sample | {"index_valid_keys": ["coord", "origin_coord"]})
    assert np.array_equal(result["origin_coord"], coord[result["segment"]])


def test_a_mixer_does_not_mix_the_offsets_from_before_sampling():
    offset = torch.tensor([8, 20])
    batch = {"coord": torch.rand(20, 3), "offset": offset, "origin_offset": offset}
    assert pcaug.PointCutMix(p=1)(batch).data["origin_offset"] is offset


@pytest.mark.parametrize("listed", [{}, {"index_valid_keys": ["coord", "segment"]}])
def test_a_new_field_is_listed_for_pointcept_transforms(listed):
    sample = {"coord": np.random.default_rng(0).random((2, 3)), "segment": np.arange(2), **listed}
    result = pcaug.GridSample(10.0, return_grid_coord=True)(sample)
    assert {"coord", "segment", "grid_coord"} <= set(result["index_valid_keys"])
    assert "grid_coord" not in sample.get("index_valid_keys", ())


def test_a_list_with_one_item_per_point_follows_its_points():
    result = drop_half({"coord": np.eye(10, 3), "row": np.arange(10), "tag": list("abcdefghij")})
    assert result["tag"] == ["abcdefghij"[row] for row in result["row"]]


def test_the_boundaries_of_follow_batch_are_rebuilt():
    batch = pyg.Batch.from_data_list([make_graph(10), make_graph(30)])
    batch["x_ptr"], batch["x_batch"] = batch.ptr, batch.batch
    for result in drop_half(batch), pcaug.PointCutMix(p=1)(batch).data:
        assert torch.equal(result.x_ptr, result.ptr)
        assert torch.equal(result.x_batch, result.batch)


def test_a_mix_of_arrays_carries_arrays():
    points = np.random.default_rng(0).random((4, 20, 3))
    mixed = pcaug.PointCutMix(p=1)(points)
    assert np.array_equal(mixed.carry(points[..., 0]), mixed.data[..., 0])


def test_a_numpy_rng_is_an_error():
    with pytest.raises(TypeError, match=r"rng must be a torch\.Generator"):
        pcaug.Scale()(np.zeros((5, 3)), np.random.default_rng(0))


def test_a_dense_dict_stays_dense():
    batch = {"coord": torch.randn(4, 20, 3), "category": torch.arange(4)}
    batch["segment"] = batch["coord"].argmax(2)
    result = pcaug.PointCutMix(p=1)(drop_half(batch)).data
    assert torch.equal(result["segment"], result["coord"].argmax(2))
    assert result["category"].soft(4).shape == (4, 4)


def test_a_batch_index_without_offsets_is_rebuilt():
    batch = {"pos": torch.randn(12, 3), "batch": torch.tensor([0] * 4 + [1] * 8)}
    assert drop_half(batch)["batch"].tolist() == [0, 0, 1, 1, 1, 1]


def test_a_resized_pyg_batch_splits_into_its_graphs():
    graphs = [make_graph(10), make_graph(30)]
    results = drop_half(pyg.Batch.from_data_list(graphs)).to_data_list()
    for graph, result in zip(graphs, results, strict=True):
        assert 2 * len(result.pos) == len(graph.pos)
        assert torch.equal(result.pos, graph.pos[result.x[:, 0]])
        assert (result.y, result.name) == (graph.y, graph.name)


def test_labels_of_one_point_graphs_stay_per_cloud():
    batch = pyg.Batch.from_data_list([make_graph(1), make_graph(1)])
    result = pcaug.corrupt(batch, "add_global", 1)
    assert (len(result.x), len(result.y)) == (4, 2)


def test_edges_survive_a_move_but_not_a_selection():
    graph = pyg.Data(pos=torch.randn(10, 3), edge_index=torch.tensor([[0, 1], [1, 2]]))
    result = pcaug.Jitter()(graph)
    assert result.edge_index is graph.edge_index
    assert set(result.keys()) == {"pos", "edge_index"}
    with pytest.raises(ValueError, match=r"invalidates \['edge_index'\]"):
        drop_half(graph)


def test_a_mixer_rejects_pos_and_mixes_it_with_offsets():
    batch = pyg.Batch.from_data_list([make_graph(10), make_graph(30)])
    mixer = pcaug.PointCutMix(p=1)
    for augment in mixer, pcaug.Compose([pcaug.Jitter(), mixer]):
        for sample in batch.pos, make_graph(10):
            with pytest.raises(ValueError, match=r"Clouds\(points, offsets=batch\.ptr\)"):
                augment(sample)
    assert (mixer(pcaug.Clouds(batch.pos, offsets=batch.ptr), batch.y).weight > 0).all()
    assert mixer(batch).data.y.partner.tolist() == [30, 10]


def test_a_jagged_result_can_be_combined_with_its_input():
    jagged = torch.nested.nested_tensor([torch.rand(4, 3), torch.rand(7, 3)], layout=torch.jagged)
    assert torch.equal((pcaug.Scale(2, 2)(jagged) - jagged).values(), jagged.values())


def test_a_jagged_result_pads_to_its_largest_cloud():
    jagged = torch.nested.nested_tensor([torch.rand(4, 3), torch.rand(8, 3)], layout=torch.jagged)
    assert drop_half(jagged).to_padded_tensor(0.0).shape == (2, 4, 3)


def test_the_gaps_of_a_jagged_tensor_are_not_points():
    padded, lengths = torch.rand(2, 9, 3), torch.tensor([4, 7])
    jagged = torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged)
    expected = torch.cat([padded[0, :4], padded[1, :7]])
    assert torch.equal(pcaug.Scale(1, 1)(jagged).values(), expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"coord": np.zeros((10, 3)), "segment": np.zeros(9)}, r"segment must be \[10, "),
        ({"coord": np.zeros((10, 3)), "offset": np.array([8, 4, 10])}, "must be sorted"),
        ({"coord": np.zeros((10, 3)), "offset": np.array([4, 9])}, "offset must .* end at 10"),
        ({"coord": np.zeros((10, 3)), "offset": np.array([5e5, 6e6, 10.0])}, "under another key"),
        ({"pos": torch.zeros(3, 3), "batch": torch.tensor([0, 1, 0])}, "sorted cloud indices"),
        ({"coord": np.zeros((10, 3), int)}, "floating-point"),
        ({"points": np.zeros((10, 3))}, "under 'coord' or 'pos'"),
        (np.zeros((3, 100)), r"got \[3, 100\]: use points\.T"),
        (np.zeros(5, [("x", "f4"), ("y", "f4"), ("z", "f4")]), "structured_to_unstructured"),
        ([[0.0, 0.0, 0.0]], "must be a tensor"),
    ],
)
def test_invalid_input_is_an_error(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pcaug.Jitter()(data)


def test_the_manual_example_for_pyg(monkeypatch):
    """This block imports PyG, so `test_manual` does not run it."""
    for name in "torch_geometric.data", "torch_geometric.loader":
        if name not in sys.modules:
            monkeypatch.setitem(sys.modules, name, pyg)
    page = (Path(__file__).parents[2] / "docs/own-loop.md").read_text()
    (source,) = re.findall(r"(?s)```py\n(.*?)```", page)
    names = {"pcaug": pcaug, "torch": torch, "F": torch.nn.functional}
    exec(source, names)
    assert isinstance(names["batch"].y, pcaug.MixedLabels)
    assert names["loss"].isfinite()
