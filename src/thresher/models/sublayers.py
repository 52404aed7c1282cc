"""The sublayers that decoder layers are made of, and the share of each that one GPU holds."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from thresher.errors import ThresherError
from thresher.integers import cdiv


class Linear(NamedTuple):
    """`copies` matrices of `[outputs, inputs]`. One that vLLM fuses is named by a part of it."""

    name: str
    outputs: int
    inputs: int
    copies: int = 1
    quantizable: bool = True


def split(size: int, ranks: int, what: str) -> int:
    if size % ranks:
        raise ThresherError(f"{what} ({size}) cannot be divided among {ranks} GPUs")
    return size // ranks


@dataclass(frozen=True)
class Attention:
    """MHA or GQA. A local layer has a sliding `window`, or attends within a `chunk`."""

    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    window: int = 0
    chunk: int = 0
    gated: bool = False  # the query projection also yields a gate for the output
    name: str = "self_attn"

    def shard(self, ranks: int) -> Self:
        """With more ranks than KV heads, several ranks hold the same head."""
        heads = split(self.num_q_heads, ranks, "the attention heads")
        if ranks % self.num_kv_heads == 0:
            return replace(self, num_q_heads=heads, num_kv_heads=1)
        kv_heads = split(self.num_kv_heads, ranks, "the KV heads")
        return replace(self, num_q_heads=heads, num_kv_heads=kv_heads)

    @property
    def q_width(self) -> int:
        return self.num_q_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.q_width * (1 + self.gated) + 2 * self.kv_width

    def linears(self, hidden: int) -> list[Linear]:
        return [
            Linear(f"{self.name}.q_proj", self.qkv_width, hidden),
            Linear(f"{self.name}.o_proj", hidden, self.q_width),
        ]


@dataclass(frozen=True)
class Indexer:
    """DSA's scorer. Every rank holds all of it."""

    num_heads: int
    head_dim: int
    topk: int


@dataclass(frozen=True)
class Latent:
    """MLA. A `sparse` layer without an indexer reuses the choice of the layer before it."""

    num_q_heads: int
    q_rank: int  # 0 where queries are not compressed
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    sparse: bool = False
    indexer: Indexer | None = None

    def shard(self, ranks: int) -> Self:
        return replace(self, num_q_heads=split(self.num_q_heads, ranks, "the attention heads"))

    @property
    def q_width(self) -> int:
        return self.num_q_heads * (self.nope_dim + self.rope_dim)

    @property
    def latent_width(self) -> int:
        return self.kv_rank + self.rope_dim

    @property
    def up_projection(self) -> Linear:
        outputs = self.num_q_heads * (self.nope_dim + self.v_dim)
        return Linear("self_attn.kv_b_proj", outputs, self.kv_rank)

    def linears(self, hidden: int) -> list[Linear]:
        query = "self_attn.q_b_proj" if self.q_rank else "self_attn.q_proj"
        linears = [
            Linear("self_attn.kv_a_proj_with_mqa", self.q_rank + self.latent_width, hidden),
            Linear(query, self.q_width, self.q_rank or hidden),
            self.up_projection,
            Linear("self_attn.o_proj", hidden, self.num_q_heads * self.v_dim),
        ]
        if self.indexer:
            heads, dim = self.indexer.num_heads, self.indexer.head_dim
            linears.append(Linear("self_attn.indexer.wq_b", heads * dim, self.q_rank))
            linears.append(Linear("self_attn.indexer.wk", dim + heads, hidden, quantizable=False))
        return linears


@dataclass(frozen=True)
class Recurrent:
    """Mamba 2 or, if `delta`, Gated DeltaNet, whose key heads play the part of Mamba's groups."""

    num_heads: int
    head_dim: int
    num_groups: int
    state_dim: int
    kernel: int
    float32_state: bool
    name: str
    delta: bool = False

    def shard(self, ranks: int) -> Self:
        heads = split(self.num_heads, ranks, "the linear attention heads")
        if self.num_groups == 1 and not self.delta:
            return replace(self, num_heads=heads)
        groups = split(self.num_groups, ranks, "the linear attention's key groups")
        return replace(self, num_heads=heads, num_groups=groups)

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_width(self) -> int:
        return self.width + 2 * self.num_groups * self.state_dim

    def linears(self, hidden: int) -> list[Linear]:
        first = "in_proj_qkv" if self.delta else "in_proj"
        return [
            Linear(f"{self.name}.{first}", self.conv_width + self.width, hidden),
            Linear(f"{self.name}.in_proj_b", (1 + self.delta) * self.num_heads, hidden, 1, False),
            Linear(f"{self.name}.conv1d", self.conv_width, self.kernel, quantizable=False),
            Linear(f"{self.name}.out_proj", hidden, self.width),
        ]


@dataclass(frozen=True)
class Mlp:
    width: int
    gated: bool = True
    name: str = "mlp"

    def shard(self, ranks: int) -> Self:
        return replace(self, width=split(self.width, ranks, "the MLP's width"))

    @property
    def up_width(self) -> int:
        return self.width * (1 + self.gated)

    def linears(self, hidden: int) -> list[Linear]:
        return [
            Linear(f"{self.name}.up_proj", self.up_width, hidden),
            Linear(f"{self.name}.down_proj", hidden, self.width),
        ]


@dataclass(frozen=True)
class Experts:
    """`count` routed experts, of which a token visits `topk`, beside an optional shared one."""

    count: int
    topk: int
    expert: Mlp
    shared: Mlp | None = None
    bias: bool = False
    local_count: int = 0  # under expert parallelism

    def shard(self, ranks: int, replicas: int = 1, by_expert: bool = False) -> Self:
        """Routed experts are spread over the data-parallel `replicas` too."""
        shared = self.shared.shard(ranks) if self.shared else None
        if by_expert:
            return replace(self, shared=shared, local_count=cdiv(self.count, ranks * replicas))
        return replace(self, shared=shared, expert=self.expert.shard(ranks * replicas))

    def routed(self, hidden: int) -> list[Linear]:
        count = self.local_count or self.count
        return [linear._replace(copies=count) for linear in self.expert.linears(hidden)]

    def linears(self, hidden: int) -> list[Linear]:
        router = Linear("router", self.count, hidden, quantizable=False)
        return [router, *self.routed(hidden), *(self.shared.linears(hidden) if self.shared else ())]


Sublayer = Attention | Latent | Recurrent | Mlp | Experts
Layer = tuple[Sublayer, ...]
