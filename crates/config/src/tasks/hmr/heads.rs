//! The heads that predict body parameters from image features: the regressor, HMR 2.0's decoder, ProHMR's flow.

use crate::Model;
use crate::schema::{choice, section};

/// The head that a config selects, with its keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HeadKind<'a> {
    /// The iterative regressor of `MODEL.HEAD`.
    Regressor,
    /// The transformer decoder of `MODEL.SMPL_HEAD` or `MODEL.MANO_HEAD`.
    Decoder(&'a DecoderHead),
    /// ProHMR's conditional flow, with the layers of `MODEL.FC_HEAD`.
    Flow(&'a Flow),
}

impl Model {
    /// The head of the `hmr` task.
    pub fn head_kind(&self) -> HeadKind<'_> {
        match (
            self.smpl_head.as_ref().or(self.mano_head.as_ref()),
            &self.flow,
        ) {
            (Some(decoder), _) => HeadKind::Decoder(decoder),
            (None, Some(flow)) => HeadKind::Flow(flow),
            (None, None) => HeadKind::Regressor,
        }
    }
}

choice! {
    /// The architecture of an `SMPL_HEAD` or `MANO_HEAD`.
    pub enum DecoderKind {
        /// One query token that attends to the image's tokens.
        TransformerDecoder = "transformer_decoder",
    }
}

choice! {
    /// The representation of a joint's rotation.
    pub enum JointRep {
        /// The first two columns of its matrix.
        SixD = "6d",
    }
}

choice! {
    /// The input of the decoder's query token.
    pub enum TransformerInput {
        /// A single zero.
        Zero = "zero",
        /// The current estimate of pose, shape and camera.
        MeanShape = "mean_shape",
    }
}

choice! {
    /// The decoder's normalization.
    pub enum DecoderNorm {
        /// Layer norm.
        Layer = "layer",
    }
}

choice! {
    /// The granularity of `EMB_DROPOUT`.
    pub enum EmbDropout {
        /// Entire tokens are removed.
        Drop = "drop",
        /// Entire tokens are set to zero.
        Zero = "zero",
        /// Single features, as in ordinary dropout.
        Normal = "normal",
    }
}

section! {
    /// The `MODEL.HEAD` section.
    pub struct Head {
        /// The width of the hidden layers.
        hidden_features: usize = "1024", Between(1, 65_536), Fixed;
        /// The number of refinement iterations.
        iterations: usize = "3", Between(1, 100), Fixed;
        /// The dropout probability of the hidden features.
        dropout: f64 = "0.5", Fraction, Fixed;
    }
}

section! {
    /// The `MODEL.SMPL_HEAD` or `MODEL.MANO_HEAD` section.
    pub struct DecoderHead {
        /// The head's architecture.
        kind: DecoderKind = "transformer_decoder", Any, Fixed;
        /// The representation of a joint's rotation.
        joint_rep: JointRep = "6d", Any, Fixed;
        /// The input of the query token: a zero, or the current estimate.
        transformer_input: TransformerInput = "zero", Any, Fixed;
        /// The number of refinement iterations.
        ief_iters: usize = "1", Between(1, 100), Fixed;
        /// Initialize the three output layers with Xavier initialization at a gain of 0.01.
        init_decoder_xavier: bool = "false", Any, Free;
        /// Adds each image token's coordinates, from -1 to 1, to its features at this scale, so that a
        /// short run learns to locate keypoints. 0 disables this, as upstream.
        coordinate_scale: f64 = "0", AtLeast(0), Fixed;
        /// The decoder's layers.
        transformer_decoder: TransformerDecoder = "{}", Any, Fixed;
    }
}

section! {
    /// A head's `TRANSFORMER_DECODER` section.
    pub struct TransformerDecoder {
        /// The width of the query token.
        dim: usize = "1024", Between(1, 65_536), Fixed;
        /// The number of layers.
        depth: usize = "6", Between(1, 256), Fixed;
        /// The number of attention heads in each layer.
        heads: usize = "8", Between(1, 256), Fixed;
        /// The dimension of each attention head.
        dim_head: usize = "64", Between(1, 4096), Fixed;
        /// The hidden width of the feed-forward sublayers.
        mlp_dim: usize = "1024", Between(1, 65_536), Fixed;
        /// The dropout probability of attention weights and features.
        dropout: f64 = "0", Fraction, Fixed;
        /// The dropout probability of the embedded query.
        emb_dropout: f64 = "0", Fraction, Fixed;
        /// The granularity of `EMB_DROPOUT`: entire tokens (`drop`, `zero`) or single features (`normal`).
        emb_dropout_type: EmbDropout = "drop", Any, Fixed;
        /// The normalization before each sublayer.
        norm: DecoderNorm = "layer", Any, Fixed;
        /// The width of the image's tokens. The backbone's width is always used.
        context_dim: Option<usize> = "null", AtLeast(1), Free;
    }
}

section! {
    /// The `MODEL.FLOW` section.
    pub struct Flow {
        /// The dimension of a pose: 6 for each of SMPL's 24 joints. With another body model, its joints determine it.
        dim: usize = "144", Predicate("144 (Baton has no flow over keypoints)", |n| n == 144.0), Fixed;
        /// The number of layers, each an ActNorm, a linear map and a coupling.
        num_layers: usize = "4", Between(1, 256), Fixed;
        /// The width of the image's features. The backbone's width is always used.
        context_features: Option<usize> = "null", AtLeast(1), Free;
        /// The hidden width of each coupling's network.
        layer_hidden_features: usize = "1024", Between(1, 65_536), Fixed;
        /// The number of residual blocks in each of those networks.
        layer_depth: usize = "2", Between(0, 256), Fixed;
    }
}

section! {
    /// The `MODEL.FC_HEAD` section.
    pub struct FcHead {
        /// The width of the hidden layer.
        num_features: usize = "1024", Between(1, 65_536), Fixed;
    }
}
