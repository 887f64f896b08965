//! Upstream's keys for the width of a head's input. The heads always use the backbone's width.

use anyhow::Result;
use baton_config::{Config, HeadKind};
use baton_models::{Backbone, ParameterLayout};

use crate::conventions::Conventions;

/// The key that states the input width of the selected head, and its value, if it is set.
fn find_configured_width(config: &Config) -> Option<(&'static str, usize)> {
    let decoder_key = Conventions::from_config(config).context_dim_key;
    match config.model.head_kind() {
        HeadKind::Regressor => None,
        HeadKind::Decoder(head) => Some((decoder_key, head.transformer_decoder.context_dim?)),
        HeadKind::Flow(flow) => Some(("MODEL.FLOW.CONTEXT_FEATURES", flow.context_features?)),
    }
}

/// Fails if an override sets the head's input width to another value than the backbone's width.
pub fn check_context_width(config: &Config) -> Result<()> {
    let Some((key, width)) = find_configured_width(config) else {
        return Ok(());
    };
    let feature_count =
        Backbone::new(&mut ParameterLayout::default().builder(), config)?.feature_count();
    if width != feature_count {
        let cause = format!("the head always uses the backbone's width, {feature_count}");
        config.reject_override(key, &cause)?;
    }
    Ok(())
}

/// Warns if the config sets the head's input width to another value than `feature_count`.
pub fn warn_about_context_width(config: &Config, feature_count: usize) {
    if let Some((key, width)) =
        find_configured_width(config).filter(|&(_, width)| width != feature_count)
    {
        log::warn!("{key} is {width}, but the head uses the backbone's {feature_count} features");
    }
}
