//! Packs: a dataset stored as an index and a few large files of labels and downscaled images.
//!
//! `docs/images.md` gives the layout of the files.

mod fingerprint;
mod index;
mod provenance;
mod read;
mod record;
mod settings;
mod write;

use anyhow::{Context, Result};
use baton_config::{Config, Split};

pub(crate) use fingerprint::ImageFingerprint;
pub(crate) use provenance::Provenance;
pub(crate) use read::Pack;
pub(crate) use record::Record;
pub(crate) use settings::PackKey;
pub(crate) use write::PackWriter;

/// The hint in errors about a pack that does not match the config.
pub(crate) const REPACK_HINT: &str =
    "run `baton pack` again with this config, or unset DATASETS.PACKS";

/// The class names stored in the packs of `DATASETS.PACKS`, if that is set.
pub fn read_packed_classes(config: &Config) -> Result<Option<Vec<String>>> {
    let first = [Split::Train, Split::Val]
        .into_iter()
        .find_map(|split| Some((split, config.datasets.list_used(split).next()?)));
    let (Some(directory), Some((split, entry))) = (&config.datasets.packs, first) else {
        return Ok(None);
    };
    let pack_key = PackKey::new(config, split, entry)?;
    let index = index::Index::open(directory, &pack_key.stem)
        .with_context(|| format!("DATASETS.{split}.{}", entry.name))?;
    pack_key.read_classes(&index.header.settings).map(Some)
}
