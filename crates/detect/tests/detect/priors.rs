//! Prior boxes, standalone and as the task generates them.

use baton_config::Size;
use baton_detect::{Corners, PriorBox};

use crate::support::{assert_error_contains, assert_near, load_fixture};

#[test]
fn priors_match_opencv() {
    let priors = PriorBox {
        min_sizes: vec![20.0, 35.9],
        max_sizes: vec![45.0, 70.0],
        aspect_ratios: vec![2.0, 1.0, 0.5, 3.0],
        clip: true,
        offset: 0.25,
        ..PriorBox::default()
    };
    let boxes = priors
        .generate_boxes(
            Size {
                height: 2,
                width: 3,
            },
            Size {
                height: 70,
                width: 100,
            },
        )
        .unwrap();
    assert_near(
        boxes.as_flattened(),
        load_fixture::<Vec<Corners>>("priors.json").as_flattened(),
        1e-6,
    );
    assert_error_contains(
        PriorBox {
            max_sizes: vec![45.0, 30.0],
            ..priors
        }
        .compute_shapes(),
        &["max sizes", "larger"],
    );
    assert_error_contains(PriorBox::default().compute_shapes(), &["min sizes"]);
}

#[test]
fn ssd300_has_its_published_priors() {
    let (sides, steps) = ([38, 19, 10, 5, 3, 1], [8.0, 16.0, 32.0, 64.0, 100.0, 300.0]);
    let sizes = [30.0, 60.0, 111.0, 162.0, 213.0, 264.0, 315.0];
    let generate_map_priors = |map: usize| {
        let priors = PriorBox {
            min_sizes: vec![sizes[map]],
            max_sizes: vec![sizes[map + 1]],
            aspect_ratios: if (1..4).contains(&map) {
                vec![2.0, 3.0]
            } else {
                vec![2.0]
            },
            step: Some([steps[map]; 2]),
            ..PriorBox::default()
        };
        priors
            .generate_boxes(Size::square(sides[map]), Size::square(300))
            .unwrap()
    };
    let priors: Vec<_> = (0..6).flat_map(generate_map_priors).collect();
    assert_eq!(priors.len(), 8732);
    let first_cell = [
        [-0.036667, -0.036667, 0.063333, 0.063333],
        [-0.057377, -0.057377, 0.084044, 0.084044],
        [-0.057377, -0.022022, 0.084044, 0.048689],
        [-0.022022, -0.057377, 0.048689, 0.084044],
    ];
    assert_near(priors[..4].as_flattened(), first_cell.as_flattened(), 1e-6);

    let model = crate::model::TestModel::new(
        "MODEL.IMAGE_SIZE=300 DETECT.PRIORS.STEPS=[8,16,32,64,100,300]",
    )
    .unwrap();
    let node = model.run_on_noise(|task, pass, images| task.infer_into_node(pass, images).unwrap());
    assert!(node.constants[0].2[..4 * 8732] == *priors.as_flattened());
    assert_eq!(node.inputs[0].shape, [4 * 8732]);
}
