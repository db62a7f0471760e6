"""Seeded inputs that are difficult for a matcher, derived from any two batches of clouds."""

import torch


def make_random_pair(batch, points, seed=0, dtype=torch.float32):
    rng = torch.Generator().manual_seed(seed)
    a, b = torch.randn(2, batch, points, 3, generator=rng, dtype=dtype)
    return a, b * torch.tensor([1.5, 0.7, 1.0]) + 0.3


def compute_cost_matrix(a, b, squared=False, unit=1.0):
    return ((a[:, None].double() - b.double()) / unit).norm(dim=-1) ** (1 + squared)


def compute_transport_cost(costs):
    """Return the exact optimal cost between uniform masses, computed by POT."""
    import ot

    masses = (torch.full((n,), 1 / n, dtype=torch.float64).numpy() for n in costs.shape)
    return float(ot.emd2(*masses, costs.numpy(), numItermax=10**8))


def repeat_first_point(cloud):
    """Replace 7 of every 8 points by the first, the worst case of point dropout."""
    return torch.where(
        (torch.arange(cloud.shape[1]) % 8 == 0)[:, None].to(cloud.device), cloud, cloud[:, :1]
    )


def cluster_points(cloud, seed):
    rng = torch.Generator().manual_seed(seed)
    centres = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    return 0.01 * cloud + centres[torch.randint(8, cloud.shape[:2], generator=rng)].to(cloud)


def add_outlier(cloud):
    return torch.cat([cloud[:, :1] + 1000, cloud[:, 1:]], 1)


def keep_axes(cloud, *axes):
    return cloud * cloud.new_tensor([axis in axes for axis in range(3)])


FAMILIES = {
    "usual": lambda a, b: (a, b),
    "repeated in a": lambda a, b: (repeat_first_point(a), b),
    "repeated in b": lambda a, b: (a, repeat_first_point(b)),
    "repeated in both": lambda a, b: (repeat_first_point(a), repeat_first_point(b)),
    "one point each": lambda a, b: (a[:, :1].expand_as(a), b[:, :1].expand_as(b)),
    "all one point": lambda a, b: (torch.ones_like(a), torch.ones_like(b)),
    "copy": lambda a, b: (a, a.flip(1)),
    "near copy": lambda a, b: (a, a.flip(1) + 1e-3 * b),
    "repeated near copy": lambda a, b: (
        repeat_first_point(a),
        repeat_first_point(a).flip(1) + 1e-3 * b,
    ),
    "clusters": lambda a, b: (cluster_points(a, 1), cluster_points(b, 2)),
    "flat": lambda a, b: (keep_axes(a, 0, 1), keep_axes(b, 0, 1)),
    "collinear": lambda a, b: (keep_axes(a, 0), keep_axes(b, 0)),
    "lattice": lambda a, b: ((3 * a).round(), (3 * b).round()),
    "distant": lambda a, b: (a, b + 100),
    "outlier": lambda a, b: (add_outlier(a), b),
    "shared outlier": lambda a, b: (add_outlier(a), add_outlier(b)),
}
