import pytest
import torch

from lightning_pcaug.ops.checks import check_clouds


def test_a_declared_channel_count_overrides_the_transposition_heuristic():
    points = torch.zeros(4, 10, 12)
    check_clouds(points, channel_count=12)
    for channel_count in (None, 10):
        with pytest.raises(ValueError, match=r"transpose.*declare the channels"):
            check_clouds(points, channel_count=channel_count)
