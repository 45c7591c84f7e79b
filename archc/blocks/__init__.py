"""Typed, frozen descriptions of models and their parts. Each lowers itself to a `Builder`. Imports no torch."""

from archc.blocks.activation import GeGlu, Gelu, Situ, SquaredRelu, SwiGlu
from archc.blocks.base import Block
from archc.blocks.depthwise import Depthwise
from archc.blocks.feed_forward import Dual, Mlp, Moe
from archc.blocks.heads import Assistant, Mtp
from archc.blocks.index import Dsa, Msa, Qsa, Reuse
from archc.blocks.mixers.attention import Gqa, Mha, Mqa
from archc.blocks.mixers.compressed import Compressed
from archc.blocks.mixers.convolution import GatedConvolution
from archc.blocks.mixers.delta import GatedDeltaNet, Kda
from archc.blocks.mixers.linear import Lightning, LinearAttention
from archc.blocks.mixers.mamba import Mamba1, Mamba2
from archc.blocks.mixers.mla import Mla
from archc.blocks.mixers.parallel import Parallel
from archc.blocks.ngrams import Ngrams
from archc.blocks.residual import Additive, AttentionResiduals, GatedStreams, HyperConnections
from archc.blocks.rope import LinearScaling, Llama3Scaling, LongRope, PartialRope, ProportionalRope, Rope, Yarn
from archc.blocks.temperature import LearnedTemperature, PowerTemperature, Temperature

# Every block that a source file can construct.
BLOCKS: tuple[type[Block], ...] = (
    *(Mha, Gqa, Mqa, Mla, Compressed, LinearAttention, Lightning, Mamba1, Mamba2, GatedDeltaNet, Kda),
    *(GatedConvolution, Parallel),
    *(Dsa, Qsa, Msa, Reuse, Ngrams, Depthwise),
    *(Temperature, PowerTemperature, LearnedTemperature),
    *(Rope, PartialRope, ProportionalRope, LinearScaling, Llama3Scaling, Yarn, LongRope),
    *(Mlp, Moe, Dual, SwiGlu, GeGlu, Situ, SquaredRelu, Gelu),
    *(Additive, HyperConnections, GatedStreams, AttentionResiduals),
    *(Mtp, Assistant),
)
