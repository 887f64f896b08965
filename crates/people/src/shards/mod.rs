//! Bodies and hands from webdataset tar shards, in the layout of HMR 2.0 and HaMeR.
//!
//! A record is an image and a pickled list of people. Each shard is indexed once, so that any person
//! can then be read with two seeks, and nothing but the index stays in memory.

mod filters;
mod histogram;
mod index;
mod record;
mod shard_file;

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::{Arc, Once};

use anyhow::{Context, Result, ensure};
use baton_config::{Config, DatasetEntry, Size};
use rayon::prelude::*;

use crate::keypoints_3d::convert_to_meters;
use crate::label_rules::{LabelKinds, LabelRules, LabelSummary, ShapeSpace, get_expansion};
use crate::{Person, Skeleton};
use baton_data::{Digester, Image, Source, tar};
use filters::Filters;
use index::{Entry, IndexCache, ShardIndex};
use shard_file::ShardFile;

/// Indexing fewer shards than this is too quick to need a progress message.
const MIN_SHARD_COUNT_TO_LOG: usize = 50;

/// Opens the shards of a config's datasets.
pub struct ShardReader {
    filters: Arc<Filters>,
    /// The directory of cached indices. The default is `baton/shards` in the user's cache directory.
    pub cache: Option<PathBuf>,
}

impl ShardReader {
    /// Prepares the filters of `DATASETS`, for labels of `skeleton`.
    pub fn new(config: &Config, skeleton: &'static Skeleton) -> Result<Self> {
        Ok(Self {
            filters: Arc::new(Filters::new(config, skeleton)?),
            cache: dirs::cache_dir().map(|directory| directory.join("baton").join("shards")),
        })
    }

    /// Opens the people of `entry` that pass the filters, in the order of its `URLS`. A record that cannot
    /// be parsed counts as one sample, which fails to load.
    pub fn open(&self, entry: &DatasetEntry, rules: LabelRules) -> Result<Box<dyn Source<Person>>> {
        let urls = entry.urls.as_ref().context("URLS is not set")?;
        let mut paths = Vec::new();
        for pattern in &urls.0 {
            paths.extend(tar::expand_pattern(pattern).context("URLS")?);
        }
        // Reports a missing shard before any is read.
        let caches: Vec<_> = (paths.par_iter())
            .map(|path| {
                IndexCache::for_shard(path, self.cache.as_deref(), &self.filters.filter_key)
            })
            .collect();
        let caches = caches.into_iter().collect::<Result<Vec<_>>>()?;

        // Each rank indexes in a different random order and reuses the cached indices of the others, which
        // divides the work.
        let (mut order, hasher) = (Vec::from_iter(0..paths.len()), RandomState::new());
        order.sort_by_cached_key(|shard| hasher.hash_one(shard));
        let log_once = Once::new();
        let load_index = |shard: usize| {
            let entries = caches[shard].read_or_build(|| {
                if paths.len() > MIN_SHARD_COUNT_TO_LOG {
                    log_once.call_once(|| {
                        log::info!(
                            "Indexing {} once; later runs reuse the index",
                            urls.0.join(", ")
                        )
                    });
                }
                index::build(&paths[shard], &self.filters)
            });
            entries.map(|entries| (shard, entries))
        };
        let mut indices = order
            .into_par_iter()
            .map(load_index)
            .collect::<Result<Vec<_>>>()?;
        indices.sort_unstable_by_key(|(shard, _)| *shard);

        let (mut len, mut kinds) = (0, LabelKinds::default());
        let mut digester = Digester::new("shards");
        if let Some(pose_histogram) = &self.filters.pose_histogram {
            digester.add_bytes(&pose_histogram.digest);
        }
        let build_shard = |(path, (_, index)): (PathBuf, (usize, ShardIndex))| {
            let ShardIndex {
                entries,
                digest,
                label_kinds,
            } = index;
            kinds.merge(label_kinds);
            digester.add_bytes(digest);
            len += entries.len();
            Shard {
                file: ShardFile::new(path),
                sample_offset: len - entries.len(),
                entries,
            }
        };
        let shards = paths.into_iter().zip(indices).map(build_shard).collect();
        ensure!(
            len > 0,
            "the shards have no record of an image and a `data.pyd` whose people pass the filters \
             (DATASETS.FILTER_*; FILTER_NUM_KP is on by default)"
        );
        let summary = LabelSummary::new(kinds, ShapeSpace::Smpl);
        rules.check_summary(entry, &summary).context("URLS")?;
        Ok(Box::new(ShardSource {
            shards,
            summary,
            len,
            digest: digester.finish(),
            filters: self.filters.clone(),
            entry: entry.clone(),
        }))
    }
}

struct Shard {
    file: ShardFile,
    /// The number of people in earlier shards.
    sample_offset: usize,
    entries: Vec<Entry>,
}

struct ShardSource {
    shards: Vec<Shard>,
    summary: LabelSummary,
    len: usize,
    digest: String,
    filters: Arc<Filters>,
    entry: DatasetEntry,
}

impl ShardSource {
    /// `labels` is the `data.pyd` of `entry` in the shard `file`.
    fn read_person(&self, file: &ShardFile, labels: tar::Member, entry: &Entry) -> Result<Person> {
        let fitted = (file.read(|file| labels.read(file)))
            .and_then(|bytes| {
                record::parse_person(&bytes, entry.person_index as usize, self.filters.skeleton)
            })
            .context("data.pyd")?;
        let mut person = self
            .filters
            .apply(fitted)
            .context("the shard has changed since the run began")?;
        convert_to_meters(&mut person.keypoints_3d, self.entry.keypoints_3d_unit);
        person.pose.take_if(|_| self.entry.use_pose == Some(false));
        person
            .betas
            .take_if(|_| self.entry.use_betas == Some(false));
        person.expansion = get_expansion(&self.entry, self.filters.skeleton, true);
        Ok(person)
    }

    fn locate_sample(&self, index: usize) -> (&Shard, &Entry) {
        let shard = &self.shards[self
            .shards
            .partition_point(|shard| shard.sample_offset <= index)
            - 1];
        (shard, &shard.entries[index - shard.sample_offset])
    }
}

impl Source<Person> for ShardSource {
    fn len(&self) -> usize {
        self.len
    }

    fn load(&self, index: usize, _size: Size) -> Result<(Image<'_>, Person)> {
        const HINT: &str = "a record's members must be adjacent, as `tar --sort=name` puts them";
        let (shard, entry) = self.locate_sample(index);
        let image = (entry.image).with_context(|| format!("it has no jpg, jpeg or png; {HINT}"))?;
        let labels = (entry.labels).with_context(|| format!("it has no data.pyd; {HINT}"))?;
        let person = self.read_person(&shard.file, labels, entry)?;
        let image = (shard.file.read(|file| image.read(file))).and_then(Image::from_bytes);
        Ok((image.context("its image")?, person))
    }

    fn describe(&self, index: usize) -> String {
        let (shard, entry) = self.locate_sample(index);
        let name = || {
            let member = entry.image.or(entry.labels)?;
            shard.file.read(|file| member.read_name(file)).ok()
        };
        let name = name().map_or("a record".into(), |name| format!("{name:?}"));
        format!(
            "{}: {name}, person {}",
            shard.file.path.display(),
            entry.person_index
        )
    }

    fn compute_digest(&self) -> Option<String> {
        Some(self.digest.clone())
    }

    fn list_label_paths(&self) -> Vec<PathBuf> {
        let histogram = self
            .filters
            .pose_histogram
            .iter()
            .map(|pose_histogram| &pose_histogram.path);
        let shards = self.shards.iter().map(|shard| &shard.file.path);
        shards.chain(histogram).cloned().collect()
    }

    fn read_label(&self, index: usize) -> Option<Person> {
        let (shard, entry) = self.locate_sample(index);
        self.read_person(&shard.file, entry.labels?, entry).ok()
    }

    fn summarize_labels(&self) -> Option<serde_json::Value> {
        Some(serde_json::json!(self.summary))
    }
}
