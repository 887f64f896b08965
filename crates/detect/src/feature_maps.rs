//! The sizes of SSD's feature maps and their priors, derived from the config.

use anyhow::{Context, Result, bail, ensure};
use baton_config::{Config, DetectPriors, PerFeatureMap, Size};
use baton_kernels::Window;

use crate::{Corners, PriorBox};

/// The maximum number of scores per image. SSD512 on LVIS's 1,203 classes has 30 million.
const MAX_SCORES: usize = 1 << 28;

/// The feature maps, from the backbone's first to the last extra one.
pub struct FeatureMapSpec {
    /// The stride of each of the backbone's feature maps, in input pixels.
    strides: Vec<usize>,
    /// The convolution that computes each extra map from the previous one.
    pub extra_convs: Vec<Window>,
    pub maps: Vec<PriorBox>,
}

impl FeatureMapSpec {
    /// `label_count` is the number of scores per prior.
    pub fn new(config: &Config, strides: Vec<usize>, label_count: usize) -> Result<Self> {
        let (prior_config, size, sizes) = (
            &config.detect.priors,
            config.model.size(),
            config.train_sizes(),
        );
        let mut spec = Self {
            strides,
            extra_convs: Vec::new(),
            maps: Vec::new(),
        };
        loop {
            let get_last_map_size = |size| spec.compute_map_sizes(size).pop().unwrap_or_default();
            let Size { height, width } = get_last_map_size(size);
            if prior_config
                .extra_maps
                .map_or(height.max(width) <= 2, |extra_count| {
                    spec.extra_convs.len() == extra_count
                })
            {
                break;
            }
            // As in SSD300, a map of 3 x 3 is followed by one cell whose kernel covers all of it.
            let padding = usize::from(
                sizes
                    .iter()
                    .any(|&size| get_last_map_size(size) != Size::square(3)),
            );
            spec.extra_convs.push(Window {
                size: 3,
                stride: 2,
                padding,
            });
        }
        let map_count = spec.strides.len() + spec.extra_convs.len();
        spec.maps = create_prior_boxes(prior_config, map_count, size.height.min(size.width))
            .context("DETECT.PRIORS")?;
        let per_cell = spec.count_priors_per_cell()?;
        for size in sizes {
            let maps = spec.compute_map_sizes(size).into_iter().zip(&per_cell);
            let prior_count: usize = maps
                .map(|(map, cell_priors)| map.height * map.width * cell_priors)
                .sum();
            ensure!(
                prior_count.saturating_mul(label_count) <= MAX_SCORES,
                "an input of {size} has {prior_count} priors of {label_count} labels, which exceeds the limit of {MAX_SCORES} scores"
            );
        }
        Ok(spec)
    }

    fn compute_map_sizes(&self, input: Size) -> Vec<Size> {
        let map_sides = |size: Size, side: &dyn Fn(usize) -> usize| Size {
            height: side(size.height),
            width: side(size.width),
        };
        let mut sizes: Vec<_> = (self.strides.iter())
            .map(|&stride| map_sides(input, &|side| side.div_ceil(stride)))
            .collect();
        for window in &self.extra_convs {
            sizes.push(map_sides(sizes[sizes.len() - 1], &|side| {
                window.compute_output_size(side)
            }));
        }
        sizes
    }

    pub fn count_priors_per_cell(&self) -> Result<Vec<usize>> {
        let count_priors = |(index, map): (usize, &PriorBox)| {
            let shapes = map
                .compute_shapes()
                .with_context(|| format!("DETECT.PRIORS, map {}", index + 1))?;
            Ok(shapes.len())
        };
        self.maps.iter().enumerate().map(count_priors).collect()
    }

    /// The priors of all maps, in the order of the network's outputs.
    pub fn generate_priors(&self, input: Size) -> Result<Vec<Corners>> {
        let maps = self.maps.iter().zip(self.compute_map_sizes(input));
        let priors: Result<Vec<_>> = maps
            .map(|(priors, map)| priors.generate_boxes(map, input))
            .collect();
        Ok(priors?.concat())
    }
}

/// The prior box parameters of `map_count` feature maps. For 6 maps and a `side` of 300 the defaults match SSD300.
fn create_prior_boxes(
    prior_config: &DetectPriors,
    map_count: usize,
    side: usize,
) -> Result<Vec<PriorBox>> {
    let expand_per_map = |key: &str,
                          configured: Option<PerFeatureMap>,
                          default: &dyn Fn(usize) -> Vec<f64>| {
        match configured {
            None => Ok((0..map_count).map(default).collect()),
            Some(PerFeatureMap(items)) if items.len() == map_count => Ok(items),
            Some(PerFeatureMap(items)) if items.len() <= 1 => Ok(vec![items.concat(); map_count]),
            Some(PerFeatureMap(items)) => bail!(
                "{key} has {} items, but the model has {map_count} maps; give one item for each, or one list for all, or set EXTRA_MAPS",
                items.len()
            ),
        }
    };
    // Cells do not shrink with the input, and priors much smaller than SSD300's would leave gaps between them.
    let side = side as f64;
    let first_size = 30f64.clamp(0.1 * side, 0.2 * side);
    let step = (1.05 * side - 2.0 * first_size) / (map_count - 1).max(1) as f64;
    let default_size = |map: usize| {
        let size = if map == 0 {
            first_size
        } else {
            2.0 * first_size + step * (map - 1) as f64
        };
        size.round().max(map as f64 + 1.0)
    };
    let min_sizes = expand_per_map("MIN_SIZES", prior_config.min_sizes.clone(), &|map| {
        vec![default_size(map)]
    })?;
    let max_sizes = expand_per_map("MAX_SIZES", prior_config.max_sizes.clone(), &|map| {
        // The default max size is the next larger min size of any map.
        let find_next_size = |&min: &f64| {
            let larger = min_sizes
                .iter()
                .flatten()
                .copied()
                .chain([default_size(map_count)])
                .filter(|&other| other > min);
            larger.reduce(f64::min).unwrap_or(1.2 * min)
        };
        min_sizes[map].iter().map(find_next_size).collect()
    })?;
    let ratios = expand_per_map(
        "ASPECT_RATIOS",
        prior_config.aspect_ratios.clone(),
        &|map| {
            if map == 0 || map + 2 >= map_count {
                vec![2.0]
            } else {
                vec![2.0, 3.0]
            }
        },
    )?;
    let steps = prior_config
        .steps
        .as_ref()
        .map(|steps| PerFeatureMap(steps.iter().map(|&step| vec![step]).collect()));
    let steps = expand_per_map("STEPS", steps, &|_| Vec::new())?;
    let create_prior_box = |map: usize| PriorBox {
        min_sizes: min_sizes[map].clone(),
        max_sizes: max_sizes[map].clone(),
        aspect_ratios: ratios[map].clone(),
        flip: prior_config.flip,
        clip: prior_config.clip,
        offset: prior_config.offset,
        step: steps[map].first().map(|&step| [step; 2]),
    };
    Ok((0..map_count).map(create_prior_box).collect())
}
