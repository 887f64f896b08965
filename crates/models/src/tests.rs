use std::sync::Arc;

use baton_collective::SingleProcessGroup;
use baton_kernels::{DeviceRequest, Window, create_tensor, read_values};

use crate::files::{LoadScope, TensorFile, load_weights, serialize_model};
use crate::*;

fn build_resnet_layout(depth: usize) -> ParameterLayout {
    let mut layout = ParameterLayout::default();
    ResNet::new(layout.builder(), depth).unwrap();
    layout
}

#[test]
fn resnet_parameter_counts_match_torchvision() {
    // sum(p.numel() for n, p in get_model(name).named_parameters() if not n.startswith("fc."))
    for (depth, count) in [
        (18, 11_176_512),
        (34, 21_284_672),
        (50, 23_508_032),
        (101, 42_500_160),
        (152, 58_143_808),
    ] {
        assert_eq!(
            build_resnet_layout(depth).count_elements(ParameterKind::Trainable),
            count
        );
    }
}

#[test]
fn convolution_weight_is_serialized_in_pytorch_layout() {
    let mut layout = ParameterLayout::default();
    ConvNorm::new(
        &mut layout.builder(),
        ["conv", "bn"],
        [3, 1],
        Window {
            size: 2,
            stride: 1,
            padding: 0,
        },
        1.0,
    );
    let mut buffers = layout.create_initial_parameters(0);
    buffers.trainable[..12]
        .copy_from_slice(&[0., 10., 20., 1., 11., 21., 2., 12., 22., 3., 13., 23.]);
    let bytes = serialize_model(&layout, &buffers).unwrap();
    let file = TensorFile::parse(&bytes).unwrap();
    assert_eq!(
        file.read_f32("conv.weight").unwrap(),
        (
            vec![1, 3, 2, 2],
            vec![0., 1., 2., 3., 10., 11., 12., 13., 20., 21., 22., 23.]
        )
    );
    let mut read = layout.create_zeroed_parameters();
    file.read_model(&layout, &mut read).unwrap();
    assert_eq!(read, buffers);
}

#[test]
fn mismatched_weights_are_rejected_with_the_tensor_name() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    let get_load_error = |depth: usize, location: &str| {
        let layout = build_resnet_layout(depth);
        format!(
            "{:#}",
            load_weights(
                location,
                &layout,
                LoadScope::Strict,
                &mut layout.create_zeroed_parameters()
            )
            .unwrap_err()
        )
    };
    let layout = build_resnet_layout(34);
    std::fs::write(
        &path,
        serialize_model(&layout, &layout.create_zeroed_parameters()).unwrap(),
    )
    .unwrap();
    let location = directory.path().to_str().unwrap();
    assert!(get_load_error(18, location).contains("no parameter for tensor layer1.2."));
    assert!(get_load_error(50, location).contains("no tensor for layer1.0.conv3.weight and"));
    std::fs::write(&path, "PK").unwrap();
    assert!(get_load_error(18, location).contains("invalid safetensors file"));
    assert!(get_load_error(18, "hf://../../x").contains("expected hf://OWNER/NAME"));
}

#[test]
fn dropout_rescales_in_training_and_is_the_identity_in_evaluation() {
    let backend =
        baton_kernels::open_backend(DeviceRequest::default(), Arc::new(SingleProcessGroup))
            .unwrap();
    let device = backend.device();
    let mut layout = ParameterLayout::default();
    let [first, second] = [(); 2].map(|()| Dropout::new(&mut layout.builder(), 2, 0.75));
    let buffers = layout
        .create_zeroed_parameters()
        .map(|flat| create_tensor(flat, [1], &device));
    let noise = Some(create_tensor(vec![0.1, 0.8, 0.9, 0.7], [1, 4], &device));
    let training = Pass::new(
        backend.clone(),
        buffers.clone(),
        Some(TrainingInputs {
            noise,
            drop_path_masks: Vec::new(),
            gradient_buffer: backend.create_gradient_buffer(1),
            options: Default::default(),
        }),
    );
    let create_input = || create_tensor(vec![1.0, 2.0], [1, 2], &device);
    assert_eq!(
        read_values(first.forward(&training, create_input())),
        [0.0, 8.0]
    );
    assert_eq!(
        read_values(second.forward(&training, create_input())),
        [4.0, 0.0]
    );
    assert_eq!(
        read_values(first.forward(&Pass::new(backend, buffers, None), create_input())),
        [1.0, 2.0]
    );
}

#[test]
fn initial_values_are_normal_and_independent_of_other_parameters() {
    let mut layout = ParameterLayout::default();
    for name in ["loaded", "fresh"] {
        layout.builder().declare_tensor(
            name,
            [100_000],
            ParameterKind::Trainable,
            Init::Normal(0.5),
        );
    }
    let (all, mut filtered) = (
        layout.create_initial_parameters(7),
        layout.create_zeroed_parameters(),
    );
    layout.initialize_parameters(7, &mut filtered, |name| name == "fresh");
    let range = layout.parameters()[1].range.clone();
    let (loaded, initialized) = (
        &filtered.trainable[..range.start],
        &filtered.trainable[range.clone()],
    );
    assert!(loaded.iter().all(|&value| value == 0.0));
    assert_eq!(initialized, &all.trainable[range]);
    for (bound, expected) in [(-1.0, 0.0228), (-0.5, 0.1587), (0.0, 0.5), (0.5, 0.8413)] {
        let fraction = initialized.iter().filter(|&&value| value < bound).count() as f32 / 1e5;
        assert!(
            (fraction - expected).abs() < 0.005,
            "{fraction} below {bound}"
        );
    }
}

#[test]
fn parameters_are_aligned_and_groups_cover_the_trainable_buffer() {
    let mut layout = ParameterLayout::default();
    let mut builder = layout.builder();
    builder.declare_tensor("first", [3], ParameterKind::Trainable, Init::Constant(1.0));
    builder.start_parameter_group(GroupOptions {
        learning_rate_multiplier: 0.1,
        weight_decay_multiplier: 0.0,
        is_clipped: true,
    });
    let names = ["upper", "lower"].map(|name| (name.into(), Init::Constant(2.0)));
    builder.declare_stacked_tensors(names, [33], ParameterKind::Trainable);
    (builder.declare_discriminator("discriminator")).declare_tensor(
        "last",
        [1],
        ParameterKind::Trainable,
        Init::Constant(3.0),
    );

    let ranges: Vec<_> = layout
        .parameters()
        .iter()
        .map(|parameter| parameter.range.clone())
        .collect();
    assert_eq!(ranges, [0..3, 64..97, 97..130, 192..193]);
    let mut expected = vec![0.0; 256];
    for (range, value) in ranges.into_iter().zip([1.0, 2.0, 2.0, 3.0]) {
        expected[range].fill(value);
    }
    assert_eq!(layout.create_initial_parameters(0).trainable, expected);
    let config = baton_config::Config::from_yaml("TRAIN: {WEIGHT_DECAY: 0.5}", &[]).unwrap();
    let groups = layout.list_parameter_groups(&config).unwrap().into_iter();
    let groups: Vec<_> = groups
        .map(|group| {
            (
                group.range,
                group.learning_rate_multiplier,
                group.weight_decay,
                group.is_clipped,
            )
        })
        .collect();
    assert_eq!(
        groups,
        [
            (0..64, 1.0, 0.5, true),
            (64..192, 0.1, 0.0, true),
            (192..256, 1.0, 0.5, false)
        ]
    );
}
