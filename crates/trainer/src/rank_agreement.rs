//! Checks that all ranks would update their shards by the same rules.

use anyhow::{Result, ensure};

use crate::gather::all_gather_variable;
use crate::model::Model;

/// Collective. Fails on all ranks unless they agree on the model's size and on the update. Each
/// rank updates other weights, so no later step would show a difference.
pub fn check_ranks_agree(model: &Model) -> Result<()> {
    let general = &model.config.general;
    let settings = format!(
        "{:?}",
        (
            &model.config.train,
            general.total_steps,
            general.gradient_buckets,
            model.backend.dtype(),
            model.layout.buffer_lengths(),
        )
    );
    let checksums = all_gather_variable(model.group(), vec![crc32c::crc32c(settings.as_bytes())])?;
    let differing_ranks: Vec<_> = (0..checksums.len())
        .filter(|&rank| checksums[rank] != checksums[0])
        .collect();
    ensure!(
        differing_ranks.is_empty(),
        "ranks {differing_ranks:?} differ from rank 0 in the model, the compute dtype, a TRAIN key, \
         GENERAL.TOTAL_STEPS or GENERAL.GRADIENT_BUCKETS; start all ranks with the same config on the same kind of device"
    );
    Ok(())
}
