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
    fused: int = 1  # how many of the checkpoint's matrices it joins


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
    narrow_v_dim: int = 0  # where values are narrower than keys
    index_dim: int = 0  # of a key that is cached beside the others, to choose among them
    borrows: bool = False  # reads the cache of an earlier layer, and has none of its own

    def shard(self, ranks: int) -> Self:
        """With more ranks than KV heads, several ranks hold the same head."""
        heads = split(self.num_q_heads, ranks, "the attention heads")
        if ranks % self.num_kv_heads == 0:
            return replace(self, num_q_heads=heads, num_kv_heads=1)
        kv_heads = split(self.num_kv_heads, ranks, "the KV heads")
        return replace(self, num_q_heads=heads, num_kv_heads=kv_heads)

    @property
    def v_dim(self) -> int:
        return self.narrow_v_dim or self.head_dim

    @property
    def q_width(self) -> int:
        return self.num_q_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.q_width * (1 + self.gated) + self.kv_width + self.num_kv_heads * self.v_dim

    def linears(self, hidden: int) -> list[Linear]:
        return [
            Linear(f"{self.name}.q_proj", self.qkv_width, hidden, fused=3),
            Linear(f"{self.name}.o_proj", hidden, self.num_q_heads * self.v_dim),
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
class Compressed:
    """DeepSeek V4's attention: a `window` of tokens, and a summary of each `ratio` older ones.

    All heads share one key, which is also the value. With a `ratio` of 0 there is only the window.
    """

    num_q_heads: int
    head_dim: int
    rope_dim: int
    q_rank: int
    out_width: int  # between the two output projections
    out_groups: int
    window: int
    ratio: int
    indexer: Indexer | None

    def shard(self, ranks: int) -> Self:
        return replace(
            self,
            num_q_heads=split(self.num_q_heads, ranks, "the attention heads"),
            out_groups=split(self.out_groups, ranks, "the output groups"),
            out_width=self.out_width // ranks,
        )

    @property
    def q_width(self) -> int:
        return self.num_q_heads * self.head_dim

    @property
    def overlap(self) -> int:
        """How many summaries a token takes part in."""
        return 2 if self.indexer else 1

    def linears(self, hidden: int) -> list[Linear]:
        summarized = (self.head_dim + (self.indexer.head_dim if self.indexer else 0)) * self.overlap
        linears = [
            Linear("attn.wq_a", self.q_rank + self.head_dim, hidden),
            Linear("attn.wq_b", self.q_width, self.q_rank),
            Linear("attn.wo_a", self.out_width, self.q_width // self.out_groups),
            Linear("attn.wo_b", hidden, self.out_width),
            Linear("attn.compressor", 2 * summarized * bool(self.ratio), hidden, quantizable=False),
        ]
        if self.indexer:
            queries = self.indexer.num_heads * self.indexer.head_dim
            linears.append(Linear("attn.indexer.wq_b", queries, self.q_rank))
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
    def chunk(self) -> int:
        """Prefix caching saves the state after whole chunks of this many tokens."""
        return 64 if self.delta else 1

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
            Linear(f"{self.name}.up_proj", self.up_width, hidden, fused=1 + self.gated),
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
    latent: int = 0  # the narrower state that the routed experts work on, if any

    def shard(self, ranks: int, replicas: int = 1, by_expert: bool = False) -> Self:
        """Routed experts are spread over the data-parallel `replicas` too."""
        shared = self.shared.shard(ranks) if self.shared else None
        if by_expert:
            return replace(self, shared=shared, local_count=cdiv(self.count, ranks * replicas))
        return replace(self, shared=shared, expert=self.expert.shard(ranks * replicas))

    def routed(self, hidden: int) -> list[Linear]:
        count = self.local_count or self.count
        linears = self.expert.linears(self.latent or hidden)
        return [linear._replace(copies=count) for linear in linears]

    def linears(self, hidden: int) -> list[Linear]:
        own = [Linear("router", self.count, hidden, quantizable=False)]
        if self.latent:
            name = self.expert.name.removesuffix("experts.0")
            own.append(Linear(f"{name}fc1_latent_proj", self.latent, hidden))
            own.append(Linear(f"{name}fc2_latent_proj", hidden, self.latent))
        return [*own, *self.routed(hidden), *(self.shared.linears(hidden) if self.shared else ())]


@dataclass(frozen=True)
class Pages:
    """A cache whose pages have a fixed size. Without a `window` it keeps every token."""

    page_size: int
    page_bytes: int
    window: int = 0

    def shard(self, ranks: int) -> Self:
        return self


@dataclass(frozen=True)
class State:
    """A recurrent state of which only the size is known."""

    nbytes: int
    chunk: int = 1  # prefix caching saves it after whole chunks of this many tokens

    def shard(self, ranks: int) -> Self:
        return replace(self, nbytes=cdiv(self.nbytes, ranks))


Cache = Attention | Latent | Compressed | Recurrent | Pages | State


@dataclass(frozen=True)
class Matrices:
    """Weights that belong to no other kind of sublayer, by how the ranks hold them."""

    whole: tuple[Linear, ...] = ()
    sliced: tuple[Linear, ...] = ()
    routed: tuple[Linear, ...] = ()  # of experts, which are spread over the replicas too

    def shard(self, ranks: int, replicas: int = 1) -> Self:
        def share(linears: tuple[Linear, ...], parts: int) -> tuple[Linear, ...]:
            return tuple(one._replace(outputs=cdiv(one.outputs, parts)) for one in linears)

        sliced, routed = share(self.sliced, ranks), share(self.routed, ranks * replicas)
        return replace(self, sliced=sliced, routed=routed)

    def linears(self, hidden: int) -> list[Linear]:
        return [*self.whole, *self.sliced, *self.routed]


@dataclass(frozen=True)
class Built(Matrices):
    """All weights and caches of a layer, as vLLM built it. Its other sublayers only compute."""

    caches: tuple[Cache, ...] = ()

    def shard(self, ranks: int, replicas: int = 1) -> Self:
        caches = tuple(cache.shard(ranks) for cache in self.caches)
        return replace(super().shard(ranks, replicas), caches=caches)


Sublayer = Attention | Latent | Compressed | Recurrent | Mlp | Experts | Matrices
Layer = tuple[Sublayer, ...]


def with_weights(layer: Layer) -> Layer:
    """The sublayers whose weights count."""
    return layer[-1:] if isinstance(layer[-1], Built) else layer


def caches_of(layer: Layer) -> tuple[Cache, ...]:
    if isinstance(layer[-1], Built):
        return layer[-1].caches
    kinds = Attention | Latent | Compressed | Recurrent
    return tuple(sublayer for sublayer in layer if isinstance(sublayer, kinds))
