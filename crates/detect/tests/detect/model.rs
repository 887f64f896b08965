//! The task on the CPU, and its outputs for `baton predict` and `baton export`.

use std::sync::Arc;

use anyhow::Result;
use baton_config::{Config, Split};
use baton_data::random::Rng;
use baton_data::{Image, SampleId};
use baton_detect::{DetectionOutput, Parameters};
use baton_kernels::{Backend, create_flat_tensor, create_tensor, read_values};
use baton_models::{ParameterLayout, Pass};
use baton_trainer::{Attribute, PredictionInput, Task, create_device_request};
use burn::tensor::Tensor;
use image::RgbImage;

use crate::support::{assert_error_contains, assert_near};

pub struct TestModel {
    config: Config,
    backend: Arc<dyn Backend>,
    layout: ParameterLayout,
    pub task: Box<dyn Task>,
}

impl TestModel {
    /// The preset, in fp32 and with `overrides`.
    pub fn new(overrides: &str) -> Result<Self> {
        let arguments = format!("GENERAL.BACKEND=cpu GENERAL.MIXED_PRECISION=false {overrides}");
        let config = Config::load(
            "detect.yaml".as_ref(),
            &Vec::from_iter(arguments.split_whitespace().map(String::from)),
        )?;
        let backend = baton_kernels::open_backend(
            create_device_request(&config, 0),
            Arc::new(baton_collective::SingleProcessGroup),
        )?;
        let mut layout = ParameterLayout::default();
        let task = baton_detect::build(&config, layout.builder(), &backend.device())?;
        Ok(Self {
            config,
            backend,
            layout,
            task,
        })
    }

    /// Calls `callback` with the initial weights and one image of noise.
    pub fn run_on_noise<T>(&self, callback: impl FnOnce(&dyn Task, &Pass, Tensor<4>) -> T) -> T {
        let (device, size) = (self.backend.device(), self.config.model.size());
        let weights = self
            .layout
            .create_initial_parameters(0)
            .map(|values| create_flat_tensor(values, &device));
        let mut rng = Rng::new(0, "", 0, 0);
        let pixels = (0..size.byte_count())
            .map(|_| 30.0 * rng.normal())
            .collect();
        callback(
            &*self.task,
            &Pass::new(self.backend.clone(), weights, None),
            create_tensor(pixels, [1, size.height, size.width, 3], &device),
        )
    }

    /// A training sample's pixels, and its objects as `[class, kind, corners]`.
    pub fn load_sample(
        &self,
        index: usize,
        augment: Option<&mut Rng>,
    ) -> Result<(RgbImage, Vec<[f32; 6]>)> {
        let (data, size) = (
            self.task.data(Split::Train)?.unwrap(),
            self.config.model.size(),
        );
        let (mut image, mut row) = (
            RgbImage::new(size.width as u32, size.height as u32),
            vec![0.0; data.label_len()],
        );
        data.load(
            SampleId { part: 0, index },
            augment,
            size,
            &mut image,
            &mut row,
        )?;
        Ok((image, row[3..].as_chunks().0[..row[2] as usize].into()))
    }
}

#[test]
fn predictions_match_detection_output_on_the_exported_node() {
    for overrides in [
        "DETECT.KEEP_TOP_K=-1 DETECT.TOP_K=4",
        "DETECT.CODE_TYPE=CORNER DETECT.SHARE_LOCATION=false DETECT.BACKGROUND_LABEL_ID=1",
        "DETECT.CODE_TYPE=CORNER_SIZE DETECT.BACKGROUND_LABEL_ID=-1 DETECT.VARIANCE_ENCODED_IN_TARGET=true",
    ] {
        let model = TestModel::new(&format!(
            "MODEL.CLASSES=[cat,dog] MODEL.RESIZE_HEIGHT=50 {overrides}"
        ))
        .unwrap();
        let (node, outputs) = model.run_on_noise(|task, pass, images| {
            (
                task.infer_into_node(pass, images.clone()).unwrap(),
                task.infer(pass, images),
            )
        });
        assert_eq!(
            (node.attributes.len(), &node.output.1[..]),
            (13, &[1, 1, 1, 7][..])
        );
        let get_attribute = |name: &str| match node
            .attributes
            .iter()
            .find(|attribute| attribute.0 == name)
            .unwrap()
            .1
        {
            Attribute::Int(value) => value as f32,
            Attribute::Float(value) => value,
            Attribute::Text(_) => unreachable!(),
            Attribute::Ints(_) => panic!("DetectionOutput has no lists"),
        };
        assert!(get_attribute("keep_top_k") > 0.0);
        let parameters = Parameters {
            share_location: get_attribute("share_location") == 1.0,
            background_label_id: get_attribute("background_label_id") as i64,
            nms_threshold: get_attribute("nms_threshold"),
            top_k: get_attribute("top_k") as i64,
            code_type: (get_attribute("code_type") as i64).try_into().unwrap(),
            variance_encoded_in_target: get_attribute("variance_encoded_in_target") == 1.0,
            keep_top_k: get_attribute("keep_top_k") as i64,
            confidence_threshold: get_attribute("confidence_threshold"),
            ..Parameters::new(get_attribute("num_classes") as usize)
        };
        let mut names = vec!["cat", "dog"];
        if let Ok(label) = usize::try_from(parameters.background_label_id) {
            names.insert(label, "background");
        }
        let [loc, conf] = [0, 1].map(|input| read_values(node.inputs[input].values.clone()));
        let mut rows = DetectionOutput::new(parameters)
            .unwrap()
            .forward(&loc, &conf, &node.constants[0].2)
            .unwrap();
        rows.sort_by(|a, b| b[2].total_cmp(&a[2]));
        for row in &mut rows {
            (3..7)
                .for_each(|edge| row[edge] = row[edge].clamp(0.0, 1.0) * [100.0, 200.0][edge % 2]);
        }
        rows.retain(|row| row[5] > row[3] && row[6] > row[4]);

        let output_row = outputs
            .into_iter()
            .flat_map(|output| read_values(output.values))
            .collect();
        let image = Image::from(RgbImage::new(200, 100));
        let result = model
            .task
            .answer(&PredictionInput::default(), &image, &[output_row], true)
            .unwrap();
        let detections = result.fields["detections"].as_array().unwrap();
        assert!(
            detections.len() == rows.len() && rows.len() > 1,
            "{overrides}: {detections:?} {rows:?}"
        );
        for (detection, row) in detections.iter().zip(&rows) {
            assert_eq!(detection["class"], names[row[1] as usize]);
            assert_near(
                &serde_json::from_value::<Vec<f32>>(detection["box"].clone()).unwrap(),
                &row[3..],
                1e-3,
            );
        }
        assert_eq!(
            result.objects.len(),
            rows.iter().filter(|row| row[2] >= 0.4).count()
        );
        assert_eq!(result.overlay.unwrap().dimensions(), (200, 100));
    }
}

#[test]
fn errors_name_the_key_that_conflicts_with_the_model() {
    for (overrides, substring) in [
        ("DETECT.NUM_CLASSES=21", "NUM_CLASSES is 21"),
        ("DETECT.BACKGROUND_LABEL_ID=2", "background_label_id is 2"),
        ("DETECT.ETA=0", "DETECT.ETA"),
        ("DETECT.CODE_TYPE=middle", "CORNER_SIZE"),
        ("DETECT.PRIORS.MIN_SIZES=[10,20]", "has 4 maps"),
        ("DETECT.PRIORS.MAX_SIZES=[50]", "map 3"),
        ("DETECT.PRIORS.VARIANCE=[1,2]", "1 number or 4"),
        ("MODEL.CLASSES=[a,b,a]", "\"a\" twice"),
    ] {
        assert_error_contains(TestModel::new(overrides), &[substring]);
    }
}
