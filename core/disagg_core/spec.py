"""The manifest. The CRD and the field reference are generated from these classes."""

import re
from typing import Annotated, Any, Literal, Self

import jinja2
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

GROUP = "disagg.dev"
VERSION = "v1alpha1"
KIND = "DisaggDeployment"
PLURAL = "disaggdeployments"

# The longest child name, NAME-workers, must fit a Service's 63 characters.
NAME_PATTERN = "^[a-z]([-a-z0-9]{0,53}[a-z0-9])?$"
NAME_RULE = (
    "the name becomes a Service's, so it must start with a letter, end with a letter or digit, "
    "and have at most 55 lower-case letters, digits and hyphens"
)
GATE_NEEDS_CTX = "a fillGate needs a CTX worker: raise ctx.replicas, or set fillGate.skipContext"
GATE_NEEDS_ONE_ROUTER = (
    "a fillGate needs exactly one router, which counts its requests: set router.replicas to 1"
)
SKIP_HAS_NO_CTX = "fillGate.skipContext uses no CTX worker: remove ctx.replicas"
AUTOSCALE_NEEDS_TARGETS = "autoscale chooses the counts that meet spec.targets: set those too"
AUTOSCALE_OWNS_REPLICAS = "autoscale sets the number of workers: remove ctx.replicas and gen.replicas"
AUTOSCALE_HAS_NO_GATE = "a fillGate needs a fixed number of workers: remove it or autoscale"
AUTOSCALE_BOUNDS = "autoscale.minWorkers must not exceed autoscale.maxWorkers"
AUTOSCALE_NEEDS_A_PAIR = (
    "without router.localPrefillFallback, a GEN needs a CTX: raise autoscale.maxWorkers to 2"
)
NODES_SHARE_RANKS = "tensorParallel counts the ranks of all nodes, so it must be a multiple of nodes"
TENANTS_DIFFER = "each tenant needs a name of its own"
MAX_DRAFT_TOKENS = 32
MAX_PRIORITY = 1000
MAX_WORKERS = 1000
RESTARTS_PER_REPLICA = 3

Role = Literal["ctx", "gen"]
ROLES: tuple[Role, ...] = ("ctx", "gen")
Component = Literal["ctx", "gen", "router"]
COMPONENTS: tuple[Component, ...] = ("ctx", "gen", "router")
Device = Literal["cuda", "cpu"]
Policy = Literal["PrefixAware", "LeastLoaded", "RoundRobin"]
ReplyFormatName = Literal[
    "auto",
    "hermes",
    "llama3",
    "qwen-xml",
    "glm",
    "deepseek",
    "deepseek-r1",
    "mistral",
    "mistral-nemo",
    "minimax",
    "granite",
    "gemma4",
    "harmony",
]
Text = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Size = Annotated[int, Field(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Field(ge=0, le=10**7)]
Timeout = Annotated[float, Field(ge=1, le=10**7)]


class Section(BaseModel):
    """A part of the manifest, read as strictly as the API server reads it."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in data.items() if value is not None or key not in known}


class SecretRef(Section):
    name: Text
    """A Secret in the deployment's namespace."""
    key: Text
    """The key within that Secret."""


class Model(Section):
    name: Text
    """A Hugging Face hub id, or a directory of safetensors."""
    revision: Text = "main"
    """The hub branch, tag or commit."""
    served_name: Text | None = None
    """What clients call the model. Unset: its name."""
    aliases: Annotated[list[Text], Field(max_length=64)] = []
    """More names that clients may call the model."""
    chat_template: Annotated[str, Field(min_length=1, max_length=32_768)] | None = None
    """A Jinja chat template of up to 32,768 characters. Unset: the model's."""
    reply_format: ReplyFormatName = "auto"
    """How the model writes its reasoning and its tool calls. auto goes by the chat template."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of unquantised numbers. auto is 16 bits on a GPU, and on a CPU with bfloat16 instructions."""
    kv_dtype: Literal["auto", "float8"] = "auto"
    """float8 keeps KV in half the bytes of 16 bits, at a small cost in accuracy. auto is the dtype."""
    max_length: Size | None = None
    """The most tokens of prompt and output together. Unset: the model's."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Merged into the model's config.json, such as the rope_parameters that turn YaRN on."""
    random_weights: bool = False
    """Serve seeded noise in the model's shape, from its config alone, for benchmarks."""
    token_secret_ref: SecretRef | None = None
    """The hub token, for a gated or private model."""
    claim_name: Text | None = None
    """A PersistentVolumeClaim, mounted at /models, that holds the weights or a hub cache."""

    @field_validator("chat_template")
    @classmethod
    def _is_jinja(cls, source: str | None) -> str | None:
        # `generation` is a block of transformers' own, which parses as any other block does.
        blocks = re.sub(r"({%[-+]?\s*(?:end)?)generation\b", r"\1with", source or "")
        try:
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(blocks)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} is not Jinja: {error.message}") from None
        except RecursionError:
            raise ValueError("the template is nested too deeply") from None
        return source

    @property
    def name_for_clients(self) -> str:
        return self.served_name or self.name


class Connector(Section):
    name: Text
    """memory, disk, or the entry point of a package in the image."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The connector's own. disk needs path, and both built-in ones take maxBytes."""


class KVCache(Section):
    max_tokens: Size | None = None
    """The pool's size, rounded down to whole blocks. Unset: by free memory."""
    prefix_caching: bool = True
    """Keep finished blocks for later prompts that start the same way."""
    connector: Connector | None = None
    """Where to keep finished blocks beyond the pool."""


class Pods(Section):
    replicas: Count | None = None
    """How many routers or workers. Unset: starts at 1, and an autoscaler may own it."""
    resources: dict[str, Any] = Field(default_factory=dict)
    """The container's requests and limits."""
    pod_template: dict[str, Any] = Field(default_factory=dict)
    """Merged into the pod template as kubectl would. The container is named worker or router."""


class Workers(Pods):
    tensor_parallel: Annotated[int, Field(ge=1, le=64)] = 1
    """How many ranks share a worker's model. Each takes one nvidia.com/gpu."""
    nodes: Annotated[int, Field(ge=1, le=64)] = 1
    """How many pods make one worker. Its ranks are spread evenly over them."""
    max_batch_size: Annotated[int, Field(ge=1, le=4096)] = 256
    """The most requests that a worker holds blocks for. It holds no more than maxBatchTokens either."""
    max_batch_tokens: Size | None = None
    """The most tokens in a step. Unset: 8192 on a GPU, 512 on a CPU."""
    kv_cache: KVCache = KVCache()
    """The pool of KV blocks."""
    rollout: Literal["Surge", "InPlace"] = "Surge"
    """Surge starts a new pod before an old one goes. InPlace does the reverse, and needs no spare GPU."""

    @model_validator(mode="after")
    def _ranks_spread_evenly(self) -> Self:
        if self.tensor_parallel % self.nodes:
            raise ValueError(NODES_SHARE_RANKS)
        return self

    @property
    def ranks_in_a_pod(self) -> int:
        return self.tensor_parallel // self.nodes


class Decoders(Workers):
    speculative_tokens: Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] = 0
    """The most tokens to draft from n-grams of the prompt and output, and verify in one step. 0: none."""


class Tenant(Section):
    name: Annotated[str, Field(max_length=63, pattern="^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
    """Up to 63 lower-case letters, digits and hyphens, by which metrics and logs know the tenant."""
    key_secret_ref: SecretRef
    """The tenant's keys, one on each line."""
    weight: Annotated[float, Field(ge=0.01, le=10_000)] = 1
    """Its share of the queue, and of the tokens that are served while others wait."""
    priority: Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    """Requests with a lower number go first."""
    tokens_per_minute: Size | None = None
    """The most tokens of prompts and output that it may use, on each router. Unset: no limit."""


class Router(Pods):
    policy: Policy = "PrefixAware"
    """How a worker is chosen. PrefixAware prefers one that has the prompt's start cached."""
    max_retries: Count = 2
    """How many further attempts a request gets in a row without a new token."""
    local_prefill_max_tokens: Count = 0
    """GEN prefills for itself when no more than this many tokens of the prompt are uncached there."""
    local_prefill_fallback: bool = True
    """Let GEN prefill for itself when no CTX matches it."""
    max_queued_requests: Count = 1024
    """How many choices may wait for a place on a GEN. More get a 429."""
    queue_timeout_seconds: Seconds = 60
    """How long a request waits for a place and KV blocks on a GEN, or for a dead GEN's replacement."""
    api_key_secret_ref: SecretRef | None = None
    """Keys for clients that belong to no tenant, one on each line. With no tenants, unset needs no key."""
    tenants: Annotated[list[Tenant], Field(max_length=256)] = []
    """Teams that each have their own keys, prefix cache and share of the workers."""
    unknown_parameters: Literal["Refuse", "Ignore"] = "Refuse"
    """What becomes of a request's unknown parameters. Ignore lists them in a response header."""
    allowed_origins: Annotated[list[Text], Field(max_length=64)] = []
    """The origins whose pages may call the API, such as https://chat.example.com, or * for all."""

    @field_validator("tenants")
    @classmethod
    def _tenants_differ(cls, tenants: list[Tenant]) -> list[Tenant]:
        if len({tenant.name for tenant in tenants}) < len(tenants):
            raise ValueError(TENANTS_DIFFER)
        return tenants


class FillGate(Section):
    target: Size
    """How many requests each GEN collects before its first forward pass."""
    stall_timeout_seconds: Seconds = 600
    """How long a fill may go without progress. 0: no bound."""
    skip_context: bool = False
    """Use no CTX. KV is noise, so the text is meaningless, and EOS is ignored."""
    once: bool = False
    """Run as a job: Succeeded after the first full batch, Failed on the first stall."""


class Recovery(Section):
    peer_timeout_seconds: Timeout = 5
    """The silence after which a router or a worker is taken for lost."""
    stall_timeout_seconds: Timeout = 30
    """How long an engine may go without finishing a step, or a front without answering its probe."""
    drain_seconds: Seconds = 60
    """How long running requests may go on after SIGTERM."""
    max_restarts: Count | None = None
    """How many crashes and stalls each role may have within the window. Unset: 3 for each of its replicas."""
    window_seconds: Timeout = 600
    """How long a crash or a stall counts."""
    scheduling_timeout_seconds: Timeout = 300
    """How long some pods of a worker may hold their nodes while its others have none."""
    release_workers: bool | None = None
    """Remove the workers once the deployment has failed or succeeded. Unset: true with a fill gate."""


class Targets(Section):
    ttft_seconds: Annotated[float, Field(ge=0.001, le=10**5)]
    """The longest that a request should wait for its first token."""
    itl_seconds: Annotated[float, Field(ge=0.001, le=10**5)]
    """The longest that the mean gap between a request's tokens should be."""
    percentile: Annotated[float, Field(ge=1, le=99.99)] = 90
    """The percentage of requests that should meet both."""

    def met_by(self, first_token_seconds: float, mean_gap_seconds: float) -> bool:
        return first_token_seconds <= self.ttft_seconds and mean_gap_seconds <= self.itl_seconds


class Autoscale(Section):
    min_workers: Annotated[int, Field(ge=0, le=MAX_WORKERS)] = 1
    """The fewest CTX and GEN workers together. With 0, an idle deployment sleeps until a request comes."""
    max_workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)]
    """The most CTX and GEN workers together."""
    wake_timeout_seconds: Timeout = 600
    """How long the router holds a request while a sleeping deployment starts a worker."""


class Spec(Section):
    model: Model
    """What to serve."""
    image: Text | None = None
    """The workers' image. Unset: the chart's."""
    device: Device | None = None
    """Where the model runs. Unset: the chart's default, or what the laptop has."""
    block_size: Annotated[int, Field(ge=1, le=1024)] = 16
    """Tokens per KV block."""
    retry: Count = 0
    """Raise it to replace the workers, which revives a failed deployment and closes its gates."""
    ctx: Workers = Workers()
    """The prefill workers. With 0 replicas, GEN prefills for itself."""
    gen: Decoders = Decoders()
    """The decode workers."""
    router: Router = Router()
    """The front door, which speaks OpenAI's and Anthropic's APIs."""
    fill_gate: FillGate | None = None
    """For benchmarks: hold each GEN until a full batch has arrived."""
    recovery: Recovery = Recovery()
    """Deadlines and the restart budget."""
    targets: Targets | None = None
    """The latencies to aim for. With them, a role that has time to spare takes the other's work."""
    autoscale: Autoscale | None = None
    """Let the measured traffic and the targets decide the number of CTX and GEN workers."""

    @model_validator(mode="after")
    def _gate_can_fill(self) -> Self:
        if self.fill_gate and self.ctx.replicas == 0 and not self.skips_context:
            raise ValueError(GATE_NEEDS_CTX)
        if self.skips_context and self.ctx.replicas:
            raise ValueError(SKIP_HAS_NO_CTX)
        if self.fill_gate and self.initial_replicas("router") != 1:
            raise ValueError(GATE_NEEDS_ONE_ROUTER)
        return self

    @model_validator(mode="after")
    def _can_autoscale(self) -> Self:
        if not self.autoscale:
            return self
        if not self.targets:
            raise ValueError(AUTOSCALE_NEEDS_TARGETS)
        if self.ctx.replicas is not None or self.gen.replicas is not None:
            raise ValueError(AUTOSCALE_OWNS_REPLICAS)
        if self.fill_gate:
            raise ValueError(AUTOSCALE_HAS_NO_GATE)
        if self.autoscale.min_workers > self.autoscale.max_workers:
            raise ValueError(AUTOSCALE_BOUNDS)
        if self.autoscale.max_workers < 2 and not self.router.local_prefill_fallback:
            raise ValueError(AUTOSCALE_NEEDS_A_PAIR)
        return self

    @property
    def targets_in_force(self) -> Targets | None:
        """A fill gate measures one role alone, so it never borrows."""
        return None if self.fill_gate else self.targets

    @property
    def skips_context(self) -> bool:
        return bool(self.fill_gate and self.fill_gate.skip_context)

    @property
    def releases_workers(self) -> bool:
        release = self.recovery.release_workers
        return self.fill_gate is not None if release is None else release

    def workers(self, role: Role) -> Workers:
        return self.ctx if role == "ctx" else self.gen

    def pods(self, component: Component) -> Pods:
        return self.router if component == "router" else self.workers(component)

    def initial_replicas(self, component: Component) -> int:
        replicas = self.pods(component).replicas
        if replicas is None:
            return 0 if component == "ctx" and self.skips_context else 1
        return replicas


class Metadata(Section):
    name: str
    namespace: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    # The rest appears in what `kubectl get -o yaml` prints.
    uid: str | None = None
    generation: int = 1
    resource_version: Any = None
    creation_timestamp: Any = None
    finalizers: Any = None
    managed_fields: Any = None
    owner_references: Any = None

    @field_validator("name")
    @classmethod
    def _makes_service_names(cls, name: str) -> str:
        if not re.fullmatch(NAME_PATTERN, name):
            raise ValueError(NAME_RULE)
        return name


class DisaggDeployment(Section):
    api_version: Literal["disagg.dev/v1alpha1"]
    kind: Literal["DisaggDeployment"]
    metadata: Metadata
    spec: Spec
    status: Any = None
