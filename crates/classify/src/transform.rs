//! Transforms a labeled image into the network's input and its label row.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_config::{ColorFormat, Config, CropMode, Fill, Interpolation, Size};
use baton_data::augment::{AutoAugment, Canvas, crops};
use baton_data::random::Rng;
use baton_data::resize::{Filter, resize};
use baton_data::warp::{Border, WarpOptions, warp};
use baton_data::{Image, Recipe, Region, RequiredRegion};
use serde_json::{Value, json};

use crate::sources::Label;

/// `CLASSIFY.CROP_MODE` with the keys that belong to it.
#[derive(Clone, Copy)]
enum Crop {
    Resized { scale: [f64; 2], ratio: [f64; 2] },
    Center,
    Padded { padding: usize },
    Mnn { fraction: [f64; 2], random: bool },
}

/// In training: crop, flip, AutoAugment, color conversion. In evaluation: center crop, color conversion.
#[derive(Clone)]
pub struct ClassificationTransform {
    crop: Crop,
    center_fraction: f64,
    filter: Filter,
    flip_rate: f32,
    auto_augment: Option<AutoAugment>,
    color_format: ColorFormat,
    classes: Arc<[String]>,
    multi_label: bool,
}

impl ClassificationTransform {
    pub fn new(config: &Config, classes: Arc<[String]>) -> Self {
        let (classify_config, mode) = (&config.classify, config.classify.crop_mode);
        Self {
            crop: match mode {
                CropMode::Resized => Crop::Resized {
                    scale: classify_config.crop_scale.unwrap_or([0.08, 1.0]),
                    ratio: classify_config.crop_ratio.unwrap_or([3.0 / 4.0, 4.0 / 3.0]),
                },
                CropMode::Center => Crop::Center,
                CropMode::Padded => Crop::Padded {
                    padding: classify_config.crop_padding.unwrap_or(4),
                },
                CropMode::Mnn => Crop::Mnn {
                    fraction: classify_config.crop_fraction.unwrap_or([1.0; 2]),
                    random: classify_config.random_crop,
                },
            },
            center_fraction: match mode {
                CropMode::Padded => 1.0,
                _ => classify_config.center_fraction.unwrap_or(0.875),
            },
            filter: match classify_config.resize_filter {
                Some(Interpolation::Nearest) => Filter::Nearest,
                Some(Interpolation::Bilinear) | None => Filter::Bilinear,
                Some(Interpolation::Bicubic) => Filter::Bicubic,
                Some(Interpolation::Area) => Filter::Area,
            },
            flip_rate: (classify_config.flip_rate).unwrap_or(if mode == CropMode::Mnn {
                0.0
            } else {
                0.5
            }) as f32,
            auto_augment: classify_config.auto_augment.map(|policy| AutoAugment {
                policy,
                interpolation: classify_config
                    .augment_interpolation
                    .unwrap_or(Interpolation::Nearest),
                fill: classify_config.augment_fill.unwrap_or_default(),
            }),
            color_format: config.model.color_format,
            classes,
            multi_label: classify_config.multi_label,
        }
    }

    /// The parameters of the evaluation view, for an export's metadata.
    pub fn describe_crop(&self) -> Value {
        match self.crop {
            Crop::Mnn { fraction, .. } => json!({"type": "mnn", "fraction": fraction}),
            _ => {
                json!({"type": "center", "fraction": self.center_fraction, "filter": self.filter.name()})
            }
        }
    }

    /// The region of an image that is resized to `size`.
    fn select_crop_region(&self, image: Size, rng: Option<&mut Rng>, size: Size) -> Region {
        match (self.crop, rng) {
            (Crop::Mnn { fraction, random }, rng) => {
                let window = crops::scale_size(image, fraction);
                crops::select_window(image, window, rng.filter(|_| random))
            }
            (Crop::Resized { scale, ratio }, Some(rng)) => {
                crops::sample_resized_crop(image, scale, ratio, rng)
            }
            _ => crops::compute_center_crop(image, size, self.center_fraction),
        }
    }

    /// Fills `pixels`, `[height, width, 3]`. Without `rng` it is the evaluation view.
    pub fn transform_image(
        &self,
        image: &Image,
        mut rng: Option<&mut Rng>,
        size: Size,
        pixels: &mut [u8],
    ) -> Result<()> {
        let region = self.select_crop_region(image.size(), rng.as_deref_mut(), size);
        if let Crop::Mnn { .. } = self.crop {
            let options = WarpOptions {
                border: Border::Replicate,
                prefilter: false,
                ..WarpOptions::default()
            };
            warp(
                image,
                crops::compute_corner_aligned_transform(region, size),
                options,
                size,
                pixels,
            )?;
        } else {
            resize(image, region, self.filter, size, pixels)?;
        }
        let mut canvas = Canvas::new(pixels, size)?;
        if let Some(rng) = rng {
            if let Crop::Padded { padding } = self.crop {
                let mut sample_shift = || rng.below(2 * padding + 1) as isize - padding as isize;
                canvas.translate(sample_shift(), sample_shift(), Fill::default());
            }
            if rng.random_bool(self.flip_rate) {
                canvas.flip();
            }
            if let Some(auto_augment) = self.auto_augment {
                auto_augment.apply(&mut canvas, rng);
            }
        }
        canvas.convert(self.color_format);
        Ok(())
    }
}

impl Recipe for ClassificationTransform {
    type Label = Label;

    fn label_len(&self) -> usize {
        self.classes.len()
    }

    fn make(
        &self,
        image: &Image,
        label: &Label,
        augment: Option<&mut Rng>,
        size: Size,
        pixels: &mut [u8],
        row: &mut [f32],
    ) -> Result<()> {
        // Sources check their labels on opening, but a pack may come from another config.
        ensure!(
            self.multi_label || label.len() == 1,
            "the image has {} labels; set CLASSIFY.MULTI_LABEL: true",
            label.len()
        );
        row.fill(0.0);
        for &class in label {
            *row.get_mut(class as usize).with_context(|| {
                format!("the label {class} is out of range for the model's classes")
            })? = 1.0;
        }
        self.transform_image(image, augment, size, pixels)
    }

    fn get_required_region(
        &self,
        image: Size,
        _: &Label,
        augment: bool,
        size: Size,
    ) -> RequiredRegion {
        let (full_image, center) = (
            Region::from_size(image),
            self.select_crop_region(image, None, size),
        );
        let compute_area = |size: Size| (size.height * size.width) as f64;
        RequiredRegion {
            region: if augment { full_image } else { center },
            downscale_factor: match self.crop {
                // Its warp reads single pixels, which downscaling would blend.
                Crop::Mnn { .. } => 1.0,
                Crop::Resized { scale, .. } if augment => {
                    (scale[0] * compute_area(image) / compute_area(size)).sqrt() as f32
                }
                _ => (center.right - center.left) / size.width as f32,
            },
        }
    }

    fn list_label_names(&self, label: &Label) -> Vec<String> {
        let get_name = |&class: &u32| self.classes.get(class as usize).cloned();
        label.iter().filter_map(get_name).collect()
    }
}
