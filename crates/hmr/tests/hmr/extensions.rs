use anyhow::Result;
use baton_config::{Config, Split};
use baton_data::SampleId;
use baton_hmr::{Extensions, LossInputs};
use baton_kernels::{create_flat_tensor, create_tensor, open_backend, read_values};
use baton_models::{ParameterLayout, Pass};
use baton_trainer::ProcessContext;
use burn::tensor::Tensor;

const MODEL: &str = "MODEL: {IMAGE_SIZE: 32, BACKBONE: {NUM_LAYERS: 18}}
DATASETS: {TRAIN: {SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 2}}}";
const BATCH_SIZE: usize = 2;

type LossFn = fn(&LossInputs) -> Tensor<2>;

/// Evaluates one batch, and returns each term's name and per-sample values.
fn compute_terms(
    overrides: &str,
    losses: &[(&'static str, LossFn)],
) -> Result<Vec<(&'static str, Vec<f32>)>> {
    let overrides = Vec::from_iter(overrides.split_whitespace().map(String::from));
    let config = Config::from_yaml(MODEL, &overrides)?;
    let extensions = losses
        .iter()
        .fold(Extensions::default(), |extensions, &(name, loss_fn)| {
            extensions.with_loss_term(name, move |_, _| Ok(loss_fn))
        });
    let backend = open_backend(Default::default(), ProcessContext::single_process().group)?;
    let (device, size, mut layout) = (
        backend.device(),
        config.model.size(),
        ParameterLayout::default(),
    );
    let task = baton_hmr::build_with_extensions(&config, layout.builder(), &device, &extensions)?;

    let dataset = task.data(Split::Train)?.unwrap();
    let (mut pixels, mut labels) = (
        vec![0; BATCH_SIZE * size.byte_count()],
        vec![0.0; BATCH_SIZE * dataset.label_len()],
    );
    let samples = pixels
        .chunks_mut(size.byte_count())
        .zip(labels.chunks_mut(dataset.label_len()));
    for (index, (pixels, labels)) in samples.enumerate() {
        dataset.load(SampleId { part: 0, index }, None, size, pixels, labels)?;
    }
    let pixels = pixels
        .into_iter()
        .map(|level| f32::from(level) / 255.0)
        .collect();
    let weights =
        (layout.create_initial_parameters(0)).map(|values| create_flat_tensor(values, &device));
    let output = task.forward(
        &Pass::new(backend, weights, None),
        create_tensor(pixels, [BATCH_SIZE, size.height, size.width, 3], &device),
        create_tensor(labels, [BATCH_SIZE, dataset.label_len()], &device),
    );
    let terms = task.terms();
    assert_eq!(output.losses.dims(), [BATCH_SIZE, terms.len()]);
    let get_column = |index| read_values(output.losses.clone().narrow(1, index, 1));
    Ok((terms.iter().enumerate())
        .map(|(index, term)| (term.name, get_column(index)))
        .collect())
}

/// The confidence-weighted L1 error of `predicted`, `[batch, keypoints, axes]`.
fn compute_l1_error(predicted: Tensor<3>, targets: Tensor<3>, confidences: Tensor<3>) -> Tensor<2> {
    ((predicted - targets).abs() * confidences)
        .flatten::<2>(1, 2)
        .sum_dim(1)
}

#[test]
fn loss_inputs_reproduce_the_builtin_terms() {
    let losses: [(&str, LossFn); 4] = [
        ("copy_keypoints_2d", |inputs| {
            let targets = inputs.target_keypoints_2d();
            compute_l1_error(
                inputs.keypoints_2d(),
                targets.clone().narrow(2, 0, 2),
                targets.narrow(2, 2, 1),
            )
        }),
        ("copy_keypoints_3d", |inputs| {
            let center_on_pelvis = |points: Tensor<3>| points.clone() - points.narrow(1, 39, 1);
            let targets = inputs.target_keypoints_3d();
            compute_l1_error(
                center_on_pelvis(inputs.keypoints_3d()),
                center_on_pelvis(targets.clone().narrow(2, 0, 3)),
                targets.narrow(2, 3, 1),
            )
        }),
        ("copy_body_pose", |inputs| {
            let errors = (inputs.rotations() - inputs.target_rotations()).slice_dim(1, 1..);
            errors.square().flatten::<2>(1, 3).sum_dim(1) * inputs.has_pose()
        }),
        ("copy_betas", |inputs| {
            (inputs.betas() - inputs.target_betas()).square().sum_dim(1) * inputs.has_betas()
        }),
    ];
    let weights = losses
        .map(|(name, _)| format!("LOSS_WEIGHTS.{name}=1 "))
        .concat();
    for head in [
        "",
        "MODEL.FLOW.LAYER_HIDDEN_FEATURES=8 TRAIN.NUM_TEST_SAMPLES=3",
    ] {
        let terms = compute_terms(&format!("{weights} {head}"), &losses).unwrap();
        let get_values = |name: &str| &terms.iter().find(|term| term.0 == name).unwrap().1;
        for (name, _) in losses {
            let expected_values = get_values(name.strip_prefix("copy_").unwrap());
            for (actual, expected) in get_values(name).iter().zip(expected_values) {
                assert!(
                    (actual / expected - 1.0).abs() < 1e-4,
                    "{name}: {actual} != {expected}"
                );
            }
        }
    }
}

#[test]
fn a_term_without_a_weight_is_omitted() {
    let expected = compute_terms("", &[]).unwrap();
    for overrides in ["", "LOSS_WEIGHTS.PENALTY=0"] {
        let actual = compute_terms(overrides, &[("penalty", |inputs| inputs.has_pose())]);
        assert_eq!(actual.unwrap(), expected);
    }
}

#[test]
fn errors_name_the_invalid_weight_term_or_dataset() {
    for (overrides, name, expected) in [
        (
            "LOSS_WEIGHTS.PENALTY=-1",
            "penalty",
            "LOSS_WEIGHTS.PENALTY is -1",
        ),
        (
            "LOSS_WEIGHTS.PENALTY=high",
            "penalty",
            "LOSS_WEIGHTS.PENALTY",
        ),
        ("", "betas", "already has a loss term named \"betas\""),
        (
            "DATASETS.TRAIN.SYNTH.TYPE=Custom",
            "penalty",
            "with_dataset",
        ),
    ] {
        let error = compute_terms(overrides, &[(name, |inputs| inputs.has_pose())]).unwrap_err();
        assert!(format!("{error:#}").contains(expected), "{error:#}");
    }
}

#[test]
#[should_panic(expected = "\"penalty\" must return one value per sample")]
fn a_term_of_the_wrong_shape_panics_with_its_name() {
    _ = compute_terms(
        "LOSS_WEIGHTS.PENALTY=1",
        &[("penalty", |inputs| inputs.betas())],
    );
}
