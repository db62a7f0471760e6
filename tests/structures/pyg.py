"""PyG's `Data`, `Batch` and `DataLoader` if they are installed, and minimal stand-ins if not."""

import importlib.util
from itertools import pairwise

import torch

if importlib.util.find_spec("torch_geometric"):
    from torch_geometric.data import Batch, Data
    from torch_geometric.loader import DataLoader
else:

    class Data:
        def __init__(self, **entries):
            vars(self).update(entries)

        def keys(self):
            return [key for key in vars(self) if not key.startswith("_")]

        def __getitem__(self, key):
            return vars(self)[key]

        def __setitem__(self, key, value):
            vars(self)[key] = value

        def __delitem__(self, key):
            del vars(self)[key]

    class Batch(Data):
        @classmethod
        def from_data_list(cls, samples):
            batch = cls(_slice_dict={}, _inc_dict={}, _num_graphs=len(samples))
            for key in samples[0].keys():  # noqa: SIM118
                values = [sample[key] for sample in samples]
                is_tensor = isinstance(values[0], torch.Tensor)
                sizes = [len(value) if is_tensor else 1 for value in values]
                batch[key] = torch.cat(values) if is_tensor else values
                batch._slice_dict[key] = torch.tensor([0, *sizes]).cumsum(0)
            batch.ptr = batch._slice_dict["pos"]
            batch.batch = torch.repeat_interleave(batch.ptr.diff())
            return batch

        def to_data_list(self):
            samples = [Data() for _ in range(self._num_graphs)]
            for key, offsets in self._slice_dict.items():
                for sample, (start, end) in zip(samples, pairwise(offsets), strict=True):
                    is_tensor = isinstance(self[key], torch.Tensor)
                    sample[key] = self[key][start:end] if is_tensor else self[key][start]
            return samples

    class DataLoader(torch.utils.data.DataLoader):
        def __init__(self, dataset, batch_size):
            super().__init__(dataset, batch_size, collate_fn=Batch.from_data_list)
