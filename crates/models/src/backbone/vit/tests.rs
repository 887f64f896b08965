use std::sync::Arc;

use baton_collective::SingleProcessGroup;
use baton_config::Config;
use baton_kernels::{
    DeviceRequest, DropPathSampler, ForwardOptions, create_flat_tensor, create_tensor, read_values,
};

use crate::{Backbone, ParameterKind, ParameterLayout, Pass, TrainingInputs};

/// `arguments` are overrides, in which `@` stands for `MODEL.BACKBONE.`.
fn parse_config(arguments: &str) -> Result<Config, String> {
    let arguments = arguments.replace('@', "MODEL.BACKBONE.");
    let overrides: Vec<_> = arguments.split_whitespace().map(Into::into).collect();
    Config::from_yaml("MODEL: {BACKBONE: {TYPE: vit}}", &overrides)
        .map_err(|error| error.to_string())
}

fn build_vit(arguments: &str) -> (Backbone, ParameterLayout) {
    let mut layout = ParameterLayout::default();
    let backbone = Backbone::new(&mut layout.builder(), &parse_config(arguments).unwrap()).unwrap();
    (backbone, layout)
}

#[test]
fn parameter_counts_match_hmr2_and_timm() {
    let (_, layout) = build_vit("MODEL.IMAGE_SIZE=256 @NUM_LAYERS=50");
    assert_eq!(layout.count_elements(ParameterKind::Trainable), 630_912_000);
    assert_eq!(layout.drop_path_rates().len(), 2 * 31);
    // sum(p.numel() for p in timm.create_model(f"vit_{variant}_patch16_224", num_classes=0).parameters())
    for (variant, count) in [
        ("small", 21_665_664),
        ("B", 85_798_656),
        ("large", 303_301_632),
    ] {
        let (_, layout) = build_vit(&format!("@FORM=timm @VARIANT={variant}"));
        assert_eq!(
            (
                layout.count_elements(ParameterKind::Trainable),
                layout.drop_path_rates().len()
            ),
            (count, 0)
        );
    }
}

#[test]
fn dinov2_parameter_counts_match_timm() {
    // vit_small_patch14_dinov2 and vit_small_patch14_reg4_dinov2, counted as above.
    for (register_count, count) in [(0, 22_056_192), (4, 22_057_344)] {
        let (_, layout) = build_vit(&format!(
            "MODEL.IMAGE_SIZE=518 @VARIANT=small @PATCH_SIZE=14 @LAYER_SCALE=true @NUM_REGISTERS={register_count}"
        ));
        assert_eq!(layout.count_elements(ParameterKind::Trainable), count);
    }
}

#[test]
fn invalid_settings_are_rejected_with_their_key() {
    for (arguments, key) in [
        ("TRAIN.MULTI_SCALE=true", "TRAIN.MULTI_SCALE"),
        ("@FORM=hmr2 @NUM_REGISTERS=4", "BACKBONE.FORM"),
        ("@NUM_HEADS=7", "BACKBONE.NUM_HEADS"),
        ("@EMBED_DIM=100", "BACKBONE.EMBED_DIM"),
        ("MODEL.IMAGE_SIZE=100", "MODEL.IMAGE_SIZE"),
        ("MODEL.IMAGE_SIZE=16", "MODEL.IMAGE_SIZE"),
        (
            "MODEL.TASK=classify MODEL.RESIZE_WIDTH=100",
            "MODEL.RESIZE_WIDTH",
        ),
        ("@TYPE=resnet @VARIANT=small", "BACKBONE.VARIANT"),
    ] {
        let error = parse_config(arguments).err().unwrap();
        assert!(error.contains(key), "{arguments}: {error}");
    }
}

/// The features of one image in a small ViT, followed by the gradients. `uniforms` has each branch's
/// drop path draw.
fn run_training_pass(arguments: &str, uniforms: &[f32], recompute: bool) -> Vec<Vec<f32>> {
    let (backbone, layout) = build_vit(&format!(
        "MODEL.IMAGE_SIZE=64 @EMBED_DIM=24 @NUM_HEADS=2 {arguments}"
    ));
    let request = DeviceRequest {
        mixed_precision: true,
        ..DeviceRequest::default()
    };
    let backend = baton_kernels::open_backend(request, Arc::new(SingleProcessGroup)).unwrap();
    let device = backend.device();
    let pixels = (0..64 * 64 * 3).map(|index| (index as f32).sin()).collect();
    let images = create_tensor(pixels, [1, 64, 64, 3], &device).cast(backend.dtype());
    let gradient_buffer = backend.create_gradient_buffer(layout.buffer_lengths().trainable);
    let masks = layout
        .drop_path_rates()
        .iter()
        .zip(uniforms)
        .map(|(&rate, &uniform)| {
            let mask = DropPathSampler::new(rate, uniform).build_mask(0..1, false);
            mask.map(|array| create_flat_tensor(array, &device))
        });
    let training = TrainingInputs {
        noise: None,
        drop_path_masks: masks.collect(),
        gradient_buffer: gradient_buffer.clone(),
        options: ForwardOptions {
            sync_batch_norm: None,
            recompute,
        },
    };
    let buffers = layout
        .create_initial_parameters(0)
        .map(|values| create_flat_tensor(values, &device));
    let pass = Pass::new(backend, buffers, Some(training));
    let features = backbone.forward_pooled(&pass, images);
    pass.backward(features.clone().exp().sum());
    [read_values(features)]
        .into_iter()
        .chain(gradient_buffer.take_gradient().into_iter().map(read_values))
        .collect()
}

#[test]
fn dropped_block_is_the_identity_and_rates_increase_with_depth() {
    let compute_features =
        |arguments, uniforms: &[f32]| run_training_pass(arguments, uniforms, false).remove(0);
    let (single_block_features, three_blocks) = (
        compute_features("@DEPTH=1", &[]),
        "@DEPTH=3 @DROP_PATH_RATE=0.5",
    );
    assert_eq!(
        compute_features(three_blocks, &[0.24, 0.24, 0.49, 0.49]),
        single_block_features
    );
    assert_ne!(
        compute_features(three_blocks, &[0.24, 0.26, 0.49, 0.49]),
        single_block_features
    );
    assert_ne!(
        compute_features(three_blocks, &[0.24, 0.24, 0.51, 0.49]),
        single_block_features
    );
}

#[test]
fn activation_checkpointing_is_bit_exact() {
    let [stored, recomputed] =
        [false, true].map(|recompute| run_training_pass("@DEPTH=2", &[0.9; 2], recompute));
    assert_eq!(stored, recomputed);
}
