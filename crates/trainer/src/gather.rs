//! Collectives for values whose sizes differ between ranks.

use anyhow::Result;
use baton_collective::Collective;
use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Collective. Returns the `values` of all ranks, concatenated in rank order.
pub fn all_gather_variable<T: Pod>(group: &dyn Collective, mut values: Vec<T>) -> Result<Vec<T>> {
    if group.world_size() == 1 {
        return Ok(values);
    }
    let lengths = group.all_gather(bytemuck::bytes_of(&values.len()))?;
    let lengths: Vec<usize> = bytemuck::pod_collect_to_vec(&lengths);
    let max_length = lengths.iter().copied().fold(1, usize::max);
    values.resize(max_length, T::zeroed());
    let padded_values: Vec<T> =
        bytemuck::pod_collect_to_vec(&group.all_gather(bytemuck::cast_slice(&values))?);
    Ok(padded_values
        .chunks(max_length)
        .zip(lengths)
        .flat_map(|(chunk, len)| &chunk[..len])
        .copied()
        .collect())
}

/// Collective. Returns the `value` of each rank.
pub fn all_gather_values<T: Serialize + DeserializeOwned>(
    group: &dyn Collective,
    value: &T,
) -> Result<Vec<T>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    let lines = all_gather_variable(group, line)?;
    Ok(serde_json::Deserializer::from_slice(&lines)
        .into_iter()
        .collect::<Result<_, _>>()?)
}

/// Collective. Returns the `value` of rank 0.
pub fn broadcast_value<T: Serialize + DeserializeOwned>(
    group: &dyn Collective,
    value: T,
) -> Result<T> {
    let mut json = serde_json::to_vec(&value)?;
    let mut len = json.len();
    group.broadcast(bytemuck::bytes_of_mut(&mut len))?;
    json.resize(len, 0);
    group.broadcast(&mut json)?;
    match group.rank() {
        0 => Ok(value),
        _ => Ok(serde_json::from_slice(&json)?),
    }
}
