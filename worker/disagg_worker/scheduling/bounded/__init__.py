"""The blocks of layers whose needs do not grow with a sequence: a sliding window, or recurrent state.

Every model has a main KV group, in which a sequence has a block for each run of its tokens. Those blocks
decide prefix hits, offers and progress, even in a model that has no layer in that group. A model may have
one bounded group beside it, with a pool of its own.

A sequence can go on from a position only if it has that position's window or state. So a hit ends at the
last block from which the bounded group can resume too. A prefill leaves such places behind, and they are
called checkpoints: one near its prompt's end, for the conversation's next turn, and one where its prompt
branched off from a cached one, for the next that begins alike.

A GEN that reads from a CTX needs no checkpoint. It takes the bounded blocks from the last offer, when they
have stopped changing, and so can use all the main blocks that it has cached.
"""
