//! Fills the hub's cache before a job queues, since a compute node may have no network access.

use anyhow::{Context, Result};
use baton_config::Config;
use baton_models::{files, hub};

use crate::inherited_keys::{find_resumed_config, inherit_from_weights};

/// Downloads every `hf://` file that training with `config` reads. A run that resumes reads none.
pub fn download_weights(config: &Config) -> Result<()> {
    let location = config.model.initial_weights();
    if let Some(location) = location.filter(|location| location.starts_with(hub::SCHEME))
        && find_resumed_config(config)?.is_none()
    {
        files::fetch_weight_files(location)
            .with_context(|| format!("cannot load weights from {location}"))?;
        inherit_from_weights(config, location)?;
    }
    Ok(())
}
