"""A decoder of any family: its embedding, its layers, the final norm and the head."""

from collections.abc import Callable, Mapping

from torch import Tensor

from disagg_worker.kernels.interface import AttentionShape, Backend, Batch
from disagg_worker.kernels.kv_cache import KVGroup
from disagg_worker.model.architecture import Architecture
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.linear import VocabularyParallelEmbedding
from disagg_worker.model.layers.norm import RMSNorm, Scale
from disagg_worker.model.layers.rope import rope_table
from disagg_worker.model.models import FAMILIES
from disagg_worker.model.shard import Shard
from disagg_worker.model.weights import Weights


class Transformer:
    def __init__(
        self,
        config: Architecture,
        weights: Weights,
        backend: Backend,
        max_length: int,
        on_layer: Callable[[int], None] = lambda done: None,
        shard: Shard | None = None,
    ) -> None:
        self.config = config
        self.backend = backend
        self.max_length = max_length
        self.shard = shard or Shard()
        self.device = weights.device
        self.dtype = weights.dtype
        self.kv_groups = [
            KVGroup(
                layers=tuple(range(config.layers)),
                heads=self.shard.kv_heads(config.kv_heads),
                head_size=config.head_size,
                dtype=self.dtype,
            )
        ]
        self.attention_shape = AttentionShape(
            heads=len(self.shard.part(config.heads)),
            kv_heads=len(self.shard.kv_heads(config.kv_heads)),
            head_size=config.head_size,
            dtype=self.dtype,
        )
        context = Context(config, weights, backend, self.shard)
        rope = rope_table(config, max_length).to(self.device)
        # Of tied weights a checkpoint may store either, or both.
        stored = [name for name in ("model.embed_tokens", "lm_head") if f"{name}.weight" in weights]
        tied = config.tied_embeddings and len(stored) < 2
        self._embedding = VocabularyParallelEmbedding(
            context, stored[0] if tied and stored else "model.embed_tokens"
        )
        self._scaled_embedding = Scale(context, config.embedding_scale)
        family = FAMILIES[config.family]
        self._layers = []
        for index in range(config.layers):
            self._layers.append(family.layer(context, index, rope))
            on_layer(index + 1)
        self._norm = RMSNorm(context, "model.norm", config.hidden_size)
        self._head = self._embedding if tied else VocabularyParallelEmbedding(context, "lm_head")
        self._scaled_for_logits = Scale(context, config.logits_scale)
        if family.has_draft_layers:
            weights.leave(rf"model\.layers\.{config.layers}\..*")
        weights.check_all_taken()

    def forward(self, batch: Batch, caches: Mapping[int, Tensor]) -> Tensor:
        """Returns the final hidden state of every token. `caches` has each layer's view of the KV cache.

        Its last collective follows its last write, so once any rank has finished, all ranks' KV is in place.
        """
        residual = self._scaled_embedding(self._embedding.embed(batch.tokens))
        update = None
        for index, layer in enumerate(self._layers):
            update = layer(residual, update, batch, caches[index])
        return self._scaled_for_logits(self._norm(residual, update))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head.logits(hidden)
