//! The digests of the task's input files other than its datasets.

use std::sync::OnceLock;

use baton_body::{Body, compute_bvh_digest};
use baton_config::{Config, is_bvh_source};
use baton_data::augment::Occluders;
use baton_data::npz::Npz;

use crate::datasets::is_mocap_used;

/// A config key, and the digest of the files that it names.
type KeyDigest = (String, String);

/// Computes each digest once for a task, although its run and each `Synthetic` dataset include it.
#[derive(Default)]
pub struct InputDigests {
    body: OnceLock<Vec<KeyDigest>>,
    mocap: OnceLock<Option<KeyDigest>>,
}

impl InputDigests {
    pub fn get_body_digests(&self, config: &Config, body: &Body) -> Vec<KeyDigest> {
        (self.body.get_or_init(|| body.compute_digests(config))).clone()
    }

    /// `None` if `DATASETS.MOCAP` is unset or unreadable. Opening the datasets reports the latter.
    pub fn get_mocap_digest(&self, config: &Config) -> Option<KeyDigest> {
        let compute_digest = || {
            let path = config.datasets.mocap.as_deref()?;
            let digest = match is_bvh_source(path) {
                true => compute_bvh_digest(path),
                false => Npz::open(path).and_then(|npz| npz.compute_digest()),
            };
            Some(("DATASETS.MOCAP".into(), digest.ok()?))
        };
        self.mocap.get_or_init(compute_digest).clone()
    }

    /// The digests of the body model, the occluders and, if training uses it, `DATASETS.MOCAP`.
    pub fn list_digests(&self, config: &Config, body: &Body) -> Vec<KeyDigest> {
        let mut digests = self.get_body_digests(config, body);
        if is_mocap_used(config, body) {
            digests.extend(self.get_mocap_digest(config));
        }
        if let Some(directory) = &config.datasets.config.occluders
            && let Ok(digest) = Occluders::compute_digest(directory)
        {
            digests.push(("DATASETS.CONFIG.OCCLUDERS".into(), digest));
        }
        digests
    }
}
