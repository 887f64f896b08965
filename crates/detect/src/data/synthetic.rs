//! Rendered scenes of the built-in body model.

use anyhow::Result;
use baton_config::{Config, DatasetEntry, Size, Split};
use baton_data::{Digester, Image, Region, Source};

use crate::{Object, ObjectKind};

pub const PERSON: &str = "person";

pub struct SyntheticScenes {
    seed: u64,
    split: Split,
    len: usize,
    class: usize,
}

impl SyntheticScenes {
    /// `class` is the model's class index for a person.
    pub fn new(config: &Config, entry: &DatasetEntry, split: Split, class: usize) -> Self {
        let len = entry.num_samples.unwrap_or(if split == Split::Train {
            100_000
        } else {
            1_000
        });
        Self {
            seed: config.general.seed,
            split,
            len,
            class,
        }
    }
}

impl Source<Vec<Object>> for SyntheticScenes {
    fn len(&self) -> usize {
        self.len
    }

    fn load(&self, index: usize, size: Size) -> Result<(Image<'_>, Vec<Object>)> {
        let (image, boxes) = baton_body::render_scene(self.seed, self.split, index, size);
        let to_object = |Region {
                             left,
                             top,
                             right,
                             bottom,
                         }| Object {
            class: self.class,
            kind: ObjectKind::Regular,
            corners: [left, top, right, bottom],
        };
        Ok((image.into(), boxes.into_iter().map(to_object).collect()))
    }

    fn describe(&self, index: usize) -> String {
        format!("synthetic scene {index} of seed {}", self.seed)
    }

    fn compute_digest(&self) -> Option<String> {
        let mut digester = Digester::new("synthetic scenes");
        digester
            .add_integer(self.seed)
            .add_bytes(self.split.as_str());
        Some(digester.finish())
    }
}
