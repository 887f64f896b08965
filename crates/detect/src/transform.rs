//! Transforms an annotated image into the network's input and its targets.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_config::{ColorFormat, Config, Size};
use baton_data::augment::Canvas;
use baton_data::random::Rng;
use baton_data::resize::{Filter, resize};
use baton_data::{Image, Recipe, Region, RequiredRegion};

use crate::boxes::{clip_box, has_area, to_pixel_region};
use crate::coding::OutputEncoding;
use crate::targets::TargetLayout;
use crate::view::{from_window_coordinates, to_window_coordinates};
use crate::{ColorJitter, Matcher, Object, View};

const FILTERS: [Filter; 5] = [
    Filter::Bilinear,
    Filter::Area,
    Filter::Nearest,
    Filter::Bicubic,
    Filter::Lanczos,
];

/// The filter of [`stretch_image`].
pub const STRETCH_FILTER: Filter = Filter::Bilinear;

/// Its labels are objects in the image's pixels.
#[derive(Clone)]
pub struct DetectionTransform {
    pub config: Config,
    pub classes: Arc<[String]>,
    pub encoding: OutputEncoding,
    pub layout: TargetLayout,
    /// One for each input size.
    pub matchers: Arc<BTreeMap<Size, Matcher>>,
}

pub fn get_extent(size: Size) -> [f32; 2] {
    [size.width as f32, size.height as f32]
}

/// Resizes the entire `image` to `size` without keeping its aspect ratio, as in evaluation and prediction.
pub fn stretch_image(
    image: &Image,
    format: ColorFormat,
    size: Size,
    pixels: &mut [u8],
) -> Result<()> {
    resize(
        image,
        Region::from_size(image.size()),
        STRETCH_FILTER,
        size,
        pixels,
    )?;
    Canvas::new(pixels, size)?.convert(format);
    Ok(())
}

pub fn check_object_count(object_count: usize, max_count: usize) -> Result<()> {
    ensure!(
        object_count <= max_count,
        "the image has {object_count} objects, but DETECT.MAX_OBJECTS is {max_count}; increase it"
    );
    Ok(())
}

impl DetectionTransform {
    /// Renders `view` into `pixels`. Only the visible part of the image is resampled and
    /// color-jittered; the padding has the mean color.
    fn render_view(
        &self,
        image: &Image,
        view: View,
        rng: &mut Rng,
        size: Size,
        pixels: &mut [u8],
    ) -> Result<()> {
        let (filter, jitter) = (
            FILTERS[rng.below(FILTERS.len())],
            ColorJitter::sample(&self.config.detect.augment, rng),
        );
        // The input pixels that the image covers completely.
        let covered = to_pixel_region(
            clip_box(to_window_coordinates(View::FULL_IMAGE.window, view.window)),
            get_extent(size),
        );
        let [left, top] = [covered.left, covered.top].map(|edge| (edge - 0.01).ceil() as usize);
        let [right, bottom] = [covered.right, covered.bottom].map(|edge| (edge + 0.01) as usize);
        let visible_size = Size {
            height: bottom.saturating_sub(top),
            width: right.saturating_sub(left),
        };
        if visible_size != size {
            let (mean, _) = self.config.model.standardization();
            let mean = mean.map(|mean| (255.0 * mean).round() as u8);
            pixels.as_chunks_mut().0.fill(mean);
        }
        if visible_size.byte_count() == 0 {
            return Ok(());
        }
        let [width, height] = get_extent(size);
        let visible_box = to_window_coordinates(
            [left, top, right, bottom].map(|edge| edge as f32),
            [0.0, 0.0, width, height],
        );
        let mut visible_pixels = vec![0; visible_size.byte_count()];
        resize(
            image,
            to_pixel_region(
                from_window_coordinates(visible_box, view.window),
                get_extent(image.size()),
            ),
            filter,
            visible_size,
            &mut visible_pixels,
        )?;
        jitter.apply(&mut visible_pixels);
        Canvas::new(&mut visible_pixels, visible_size)?.convert(self.config.model.color_format);
        let first_column = if view.is_flipped {
            size.width - right
        } else {
            left
        };
        let rows = pixels
            .as_chunks_mut::<3>()
            .0
            .chunks_mut(size.width)
            .skip(top);
        for (row, source_row) in rows.zip(visible_pixels.as_chunks().0.chunks(visible_size.width)) {
            let row = &mut row[first_column..][..visible_size.width];
            row.copy_from_slice(source_row);
            if view.is_flipped {
                row.reverse();
            }
        }
        Ok(())
    }
}

impl Recipe for DetectionTransform {
    type Label = Vec<Object>;

    fn label_len(&self) -> usize {
        let priors = self.matchers.values().map(|matcher| matcher.priors().len());
        self.layout.len(priors.max().unwrap_or(0))
    }

    fn make(
        &self,
        image: &Image,
        label: &Vec<Object>,
        augment: Option<&mut Rng>,
        size: Size,
        pixels: &mut [u8],
        row: &mut [f32],
    ) -> Result<()> {
        let (detect_config, flip_config) = (&self.config.detect, &self.config.datasets.config);
        check_object_count(label.len(), self.layout.max_objects)?;
        let [width, height] = get_extent(image.size());
        let mut objects: Vec<_> = (label.iter())
            .map(|object| Object {
                corners: clip_box(to_window_coordinates(
                    object.corners,
                    [0.0, 0.0, width, height],
                )),
                ..*object
            })
            .filter(|object| has_area(object.corners))
            .collect();
        match augment {
            Some(rng) => {
                let flip_probability = if flip_config.do_flip {
                    flip_config.flip_aug_rate as f32
                } else {
                    0.0
                };
                let view = View::sample(&detect_config.augment, flip_probability, &objects, rng);
                objects = objects
                    .iter()
                    .filter_map(|object| view.transform_object(object))
                    .collect();
                self.render_view(image, view, rng, size, pixels)?;
            }
            None => stretch_image(image, self.config.model.color_format, size, pixels)?,
        }
        let matcher = self
            .matchers
            .get(&size)
            .with_context(|| format!("the model has no priors for an input of {size}"))?;
        let matches = matcher.assign_targets(&objects, detect_config.overlap_threshold as f32);
        (self.layout).write_row(
            row,
            &objects,
            matcher.priors(),
            &matches,
            &self.encoding,
            detect_config.neg_pos_ratio,
        );
        Ok(())
    }

    fn get_required_region(
        &self,
        image: Size,
        _: &Vec<Object>,
        augment: bool,
        size: Size,
    ) -> RequiredRegion {
        let ([width, height], [input_width, input_height]) = (get_extent(image), get_extent(size));
        let min_crop = if augment {
            self.config.detect.augment.min_crop as f32
        } else {
            1.0
        };
        RequiredRegion {
            region: Region::from_size(image),
            downscale_factor: (min_crop * (width / input_width).min(height / input_height))
                .max(1.0),
        }
    }

    fn list_label_names(&self, label: &Vec<Object>) -> Vec<String> {
        label
            .iter()
            .map(|object| self.classes[object.class].clone())
            .collect()
    }
}
