//! The head of HMR 2.0, HaMeR and CameraHMR: one query token that attends to the image's tokens.

use anyhow::{Result, ensure};
use baton_config::{DecoderHead, EmbDropout, TransformerInput};
use baton_models::{Builder, Dropout, Init, Linear, Param, ParameterKind, Pass};
use burn::tensor::{DType, Device, Tensor};

use super::decoder_layer::{Dropouts, Layer};
use super::iterative_readout::IterativeReadout;
use super::mean_params::MeanParams;
use super::token_coordinates::TokenCoordinates;

/// The dropouts of one iteration.
struct IterationDropouts {
    token: Dropout,
    layers: Vec<Dropouts>,
}

pub struct Decoder {
    config: DecoderHead,
    coordinates: Option<TokenCoordinates>,
    embedding: Linear,
    position: Param<3>,
    layers: Vec<Layer>,
    readout: IterativeReadout,
    iterations: Vec<IterationDropouts>,
}

impl Decoder {
    /// An image has at most `max_token_count` tokens of `width` features. The query's input starts with
    /// `conditioning_len` values. `pose_tensor_name` is the name of the mean pose.
    pub fn new(
        mut builder: Builder,
        config: &DecoderHead,
        [max_token_count, width]: [usize; 2],
        conditioning_len: usize,
        means: MeanParams,
        pose_tensor_name: &str,
        device: &Device,
    ) -> Result<Self> {
        let decoder_config = &config.transformer_decoder;
        ensure!(
            decoder_config.emb_dropout == 0.0
                || decoder_config.emb_dropout_type != EmbDropout::Drop,
            "TRANSFORMER_DECODER.EMB_DROPOUT_TYPE `drop` would remove the decoder's only token; \
             set it to `zero` or `normal`, or set EMB_DROPOUT to 0"
        );
        let input_count = match config.transformer_input {
            TransformerInput::Zero => 1,
            TransformerInput::MeanShape => means.iter().map(Vec::len).sum(),
        };
        let dropout_mask_len = match decoder_config.emb_dropout_type {
            EmbDropout::Normal => decoder_config.dim,
            EmbDropout::Zero | EmbDropout::Drop => 1,
        };
        let iterations = (0..config.ief_iters).map(|_| IterationDropouts {
            token: Dropout::new(
                &mut builder,
                dropout_mask_len,
                decoder_config.emb_dropout as f32,
            ),
            layers: (0..decoder_config.depth)
                .map(|_| Dropouts::new(&mut builder, decoder_config, max_token_count))
                .collect(),
        });
        let iterations = iterations.collect();
        let mut transformer = builder.at("transformer");
        let create_layer = |index| {
            Layer::new(
                transformer.at(format!("transformer.layers.{index}")),
                decoder_config,
                width,
            )
        };
        Ok(Self {
            config: config.clone(),
            coordinates: (config.coordinate_scale > 0.0).then(|| {
                TokenCoordinates::new(config.coordinate_scale, width, max_token_count, device)
            }),
            layers: (0..decoder_config.depth).map(create_layer).collect(),
            embedding: Linear::new(
                transformer.at("to_token_embedding"),
                conditioning_len + input_count,
                decoder_config.dim,
            ),
            position: transformer.declare_tensor(
                "pos_embedding",
                [1, 1, decoder_config.dim],
                ParameterKind::Trainable,
                Init::Normal(1.0),
            ),
            readout: IterativeReadout::new(
                &mut builder,
                decoder_config.dim,
                config.init_decoder_xavier,
                means,
                [pose_tensor_name, "init_betas", "init_cam"],
            ),
            iterations,
        })
    }

    /// From `[batch, rows, columns, width]` to the pose, betas and camera, each `[batch, len]`.
    pub fn forward(
        &self,
        pass: &Pass,
        tokens: Tensor<4>,
        conditioning: Option<Tensor<2>>,
    ) -> [Tensor<2>; 3] {
        let (decoder_config, mut tokens) =
            (&self.config.transformer_decoder, tokens.cast(DType::F32));
        if let Some(coordinates) = &self.coordinates {
            tokens = coordinates.add_to_tokens(tokens);
        }
        let tokens = tokens.flatten::<3>(1, 2);
        let mut estimate = self.readout.get_initial_estimate(pass, tokens.dims()[0]);
        for iteration in &self.iterations {
            let mut input = match self.config.transformer_input {
                TransformerInput::Zero => {
                    estimate[2].clone().narrow(1, 0, 1).without_autodiff() * 0.0
                }
                TransformerInput::MeanShape => Tensor::cat(estimate.to_vec(), 1),
            };
            if let Some(conditioning) = conditioning.clone() {
                input = Tensor::cat(vec![conditioning, input], 1);
            }
            let mut x = iteration
                .token
                .forward(pass, self.embedding.forward(pass, input));
            if pass.is_training() && decoder_config.emb_dropout_type == EmbDropout::Zero {
                // Upstream does not scale up the tokens that it keeps.
                x = x * (1.0 - decoder_config.emb_dropout);
            }
            x = x + pass.get_parameter(self.position).flatten(0, 1);
            for (layer, dropouts) in self.layers.iter().zip(&iteration.layers) {
                x = layer.forward(pass, x, tokens.clone(), dropouts);
            }
            estimate = self.readout.refine(pass, estimate, x);
        }
        estimate
    }
}
