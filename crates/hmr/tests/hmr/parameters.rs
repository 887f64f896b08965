use baton_body::export::NpzWriter;
use baton_models::{FlatParameters, ParameterKind, ParameterLayout};
use baton_people::{BODY, LabelLayout};

use crate::build_task;

const SMALL_FLOW: &str = "MODEL: {BACKBONE: {NUM_LAYERS: 18}, FLOW: {LAYER_HIDDEN_FEATURES: 8}}";

fn get_tensor(
    layout: &ParameterLayout,
    weights: &FlatParameters<Vec<f32>>,
    name: &str,
) -> Vec<f32> {
    let entry = layout
        .parameters()
        .iter()
        .find(|entry| entry.name == name)
        .unwrap();
    weights[entry.kind][entry.range.clone()].into()
}

#[test]
fn parameter_counts_match_upstream() {
    let count_parameters = |yaml: &str, prefix: &str| -> usize {
        let (_, layout) = build_task(yaml).unwrap();
        (layout.parameters().iter())
            .filter(|entry| {
                entry.kind == ParameterKind::Trainable && entry.name.starts_with(prefix)
            })
            .map(|entry| entry.range.len())
            .sum()
    };
    assert_eq!(
        count_parameters("MODEL: {BACKBONE: {NUM_LAYERS: 50}}", ""),
        26_977_501
    );
    assert_eq!(
        count_parameters("MODEL: {BACKBONE: {NUM_LAYERS: 50}, FLOW: {DIM: 144}}", ""),
        51_513_389
    );
    let hmr2 = "MODEL: {BACKBONE: {TYPE: vit}, SMPL_HEAD: {TYPE: transformer_decoder}}";
    assert_eq!(count_parameters(hmr2, "smpl_head."), 39_547_037);
    assert_eq!(
        count_parameters("LOSS_WEIGHTS: {ADVERSARIAL: 0.1}", "discriminator."),
        1_807_619
    );
    assert_eq!(
        count_parameters("LOSS_WEIGHTS: {ADVERSARIAL: 0}", "discriminator."),
        0
    );
}

#[test]
fn spin_mean_pose_is_converted_for_each_head() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("mean.npz");
    let mut file = NpzWriter::create(&path).unwrap();
    file.write_array("pose", &[144], [1f32, 0., 0., -1., 0., 0.].repeat(24))
        .unwrap();
    file.write_array("shape", &[1, 10], [0f32; 10]).unwrap();
    file.write_array("cam", &[3], [0.9f32, 0., 0.]).unwrap();
    file.finish().unwrap();
    for (head, name) in [
        ("HEAD: {HIDDEN_FEATURES: 8}", "head.init_pose"),
        (
            "SMPL_HEAD: {TRANSFORMER_DECODER: {depth: 1}}",
            "smpl_head.init_body_pose",
        ),
    ] {
        let yaml = format!(
            "SMPL: {{MEAN_PARAMS: {path:?}}}\nMODEL: {{BACKBONE: {{NUM_LAYERS: 18}}, {head}}}"
        );
        let (_, layout) = build_task(&yaml).unwrap();
        assert_eq!(
            get_tensor(&layout, &layout.create_initial_parameters(0), name),
            [1., 0., 0., 0., -1., 0.].repeat(24)
        );
    }
}

#[test]
fn actnorm_is_initialized_once_from_enough_labeled_poses() {
    let (task, layout) = build_task(SMALL_FLOW).unwrap();
    let label_layout = LabelLayout::new(&BODY, 0);
    // Eight labeled poses, whose first value is 1 or 3, and one without a label.
    let create_label_row = |index: usize| {
        let mut values = vec![0.0; label_layout.row_len()];
        values[label_layout.rotations.start] = [1.0, 3.0][index % 2];
        values[label_layout.has_pose.start] = f32::from(index < 8);
        values
    };
    let mut weights = layout.create_initial_parameters(0);
    let mut batch_count = 0;
    let mut batches = std::iter::repeat_with(|| {
        batch_count += 1;
        Ok((0..9).flat_map(create_label_row).collect())
    });
    task.initialize(&mut weights, &mut batches).unwrap();
    let initialized_weights = weights.clone();
    task.initialize(&mut weights, &mut batches).unwrap();
    assert!(batch_count == 2 && weights == initialized_weights);

    let get_flow_tensor = |name: &str| {
        get_tensor(
            &layout,
            &weights,
            &format!("flow.flow._transform._transforms.{name}"),
        )
    };
    let (scale, shift) = (
        get_flow_tensor("0.log_scale")[0].exp(),
        get_flow_tensor("0.shift")[0],
    );
    assert!((scale - (15.0f32 / 16.0).sqrt()).abs() < 1e-4 && (2.0 * scale + shift).abs() < 1e-6);
    // A value that never changes still has the noise of training.
    assert!((get_flow_tensor("0.log_scale")[1].exp() - 200.0).abs() < 1e-2);
    assert_eq!(
        [
            get_flow_tensor("9.initialized"),
            get_tensor(&layout, &weights, "initialized")
        ],
        [[1.0]; 2]
    );
}

#[test]
fn errors_name_the_unsupported_key() {
    for (yaml, key) in [
        ("MODEL: {COLOR_FORMAT: bgr}", "MODEL.COLOR_FORMAT is bgr"),
        (
            "MODEL: {SMPL_HEAD: {TRANSFORMER_DECODER: {emb_dropout: 0.1}}}",
            "EMB_DROPOUT_TYPE `drop`",
        ),
    ] {
        let error = format!("{:#}", build_task(yaml).err().unwrap());
        assert!(error.contains(key), "{error}");
    }
}
