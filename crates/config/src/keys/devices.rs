//! The value of `GENERAL.DEVICES`.

use std::collections::HashSet;

use serde_json::Value as Json;

use crate::error::Result;
use crate::field::Field;
use crate::node::{Node, Value};

const DEVICES_KEY: &str = "GENERAL.DEVICES";
const GPU_COUNT_KEY: &str = "GENERAL.NUM_GPUS";

/// The GPUs that a node's ranks run on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Devices {
    /// One rank on each visible GPU.
    Auto,
    /// For each local rank, an index into the visible GPUs.
    Indices(Vec<usize>),
}

impl Field for Devices {
    fn describe_type() -> String {
        "`auto` or a list of distinct GPU indices".into()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        if (node.as_text()).is_some_and(|text| text.trim().eq_ignore_ascii_case("auto")) {
            return Ok(Some(Self::Auto));
        }
        let is_valid = |indices: &Vec<usize>| {
            !indices.is_empty() && HashSet::<_>::from_iter(indices).len() == indices.len()
        };
        let indices = Vec::<usize>::read(node, key)?;
        Ok(indices.filter(is_valid).map(Self::Indices))
    }

    fn to_json(&self) -> Json {
        match self {
            Self::Auto => "auto".into(),
            Self::Indices(indices) => indices.to_json(),
        }
    }
}

/// Makes `GENERAL.NUM_GPUS` and `GENERAL.DEVICES` consistent. An override takes precedence over a file's value.
pub(crate) fn reconcile_devices(root: &mut Node) -> Result<()> {
    let Some(node) = root.find_set(DEVICES_KEY).cloned() else {
        return Ok(());
    };
    let count_node = root.find(GPU_COUNT_KEY);
    let is_count_override = count_node.is_some_and(|count| count.origin.is_override());
    let gpu_count = count_node.map_or(Ok(Some(1)), |count| usize::read(count, GPU_COUNT_KEY))?;
    // A value of the wrong type is reported when its key is read.
    let (Some(devices), Some(gpu_count)) = (Devices::read(&node, DEVICES_KEY)?, gpu_count) else {
        return Ok(());
    };
    let prefers_count = is_count_override && !node.origin.is_override();
    let prefers_devices = gpu_count == 1 || node.origin.is_override() && !is_count_override;
    match devices {
        Devices::Auto if prefers_count || !prefers_devices => drop(root.take(DEVICES_KEY)),
        Devices::Auto => drop(root.take(GPU_COUNT_KEY)),
        Devices::Indices(indices) if prefers_count && (1..indices.len()).contains(&gpu_count) => {
            let first_indices = indices[..gpu_count].into();
            *root.find_or_insert(DEVICES_KEY, &node.origin)? =
                Node::from_json(&first_indices, DEVICES_KEY, &node.origin);
        }
        Devices::Indices(indices) if prefers_devices || gpu_count == indices.len() => {
            *root.find_or_insert(GPU_COUNT_KEY, &node.origin)? =
                Value::from_plain_scalar(&indices.len().to_string()).into_node(&node.origin);
        }
        Devices::Indices(indices) => {
            let message = format!(
                "lists {} GPU(s), but {GPU_COUNT_KEY} is {gpu_count}; list as many, or set {DEVICES_KEY}=null",
                indices.len()
            );
            return Err(node.origin.build_error(DEVICES_KEY, message));
        }
    }
    Ok(())
}
