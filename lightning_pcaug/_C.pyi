"""The compiled kernels. `lightning_pcaug.ops.native.launch` is their only caller."""

from collections.abc import Callable

CENTRES_PER_BLOCK: int
CUDA_BUILD: str
LEAST_VARIANCE_SHARE: float
MAX_POINTS: int
MOST_NEIGHBOURS_ON_GPU: int
PANEL: int

def instruction_set() -> str: ...
def cuda_obstacle(device: int, /) -> str: ...
def norm_parts(rows: int, channels: int, /) -> int: ...
def get_max_flow_count(n: int, m: int, /) -> int: ...
def match_workspace(points: int, device: int, /) -> int: ...

affine: Callable[..., None]
argmax: Callable[..., None]
argmax_gradient: Callable[..., None]
ball_query: Callable[..., None]
edge_maximum: Callable[..., None]
edge_maximum_gradient: Callable[..., None]
farthest: Callable[..., None]
gram: Callable[..., None]
knn: Callable[..., None]
match: Callable[..., None]
normalise: Callable[..., None]
normalise_frozen: Callable[..., None]
normalise_gradient: Callable[..., None]
pool_edges: Callable[..., None]
pool_edges_gradient: Callable[..., None]
pool_products: Callable[..., None]
pool_products_gradient: Callable[..., None]
transport: Callable[..., None]

# Packed batches, on the CPU only.
add_noise: Callable[..., None]
apply_affine: Callable[..., None]
choose_per_key: Callable[..., None]
copy_columns: Callable[..., None]
displace: Callable[..., None]
expand_ranges: Callable[..., None]
gather_rows: Callable[..., None]
get_cell_keys: Callable[..., None]
get_squared_distances: Callable[..., None]
mask_in_box: Callable[..., None]
mask_lowest: Callable[..., None]
mask_random: Callable[..., None]
scale_and_shift: Callable[..., None]
select_masked: Callable[..., None]
shift_hue: Callable[..., None]
shuffle_rows: Callable[..., None]
summarise: Callable[..., None]
transform_normals: Callable[..., None]
unpack_cell_keys: Callable[..., None]
zero_rows: Callable[..., None]
