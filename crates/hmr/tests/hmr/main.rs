//! Tests the task through its public API: its parameters, its predictions and its extensions.

mod extensions;
mod parameters;
mod predict;

use anyhow::Result;
use baton_config::Config;
use baton_models::ParameterLayout;
use baton_trainer::Task;
use burn::tensor::Device;

fn build_task(yaml: &str) -> Result<(Box<dyn Task>, ParameterLayout)> {
    let (config, mut layout) = (Config::from_yaml(yaml, &[])?, ParameterLayout::default());
    let task = baton_hmr::build(&config, layout.builder(), &Device::flex())?;
    Ok((task, layout))
}

#[test]
fn an_override_of_the_context_width_must_match_the_backbone() {
    for key in [
        "MODEL.SMPL_HEAD.TRANSFORMER_DECODER.CONTEXT_DIM",
        "MODEL.MANO_HEAD.TRANSFORMER_DECODER.CONTEXT_DIM",
        "MODEL.FLOW.CONTEXT_FEATURES",
    ] {
        let load_config = |width| Config::from_yaml("{}", &[format!("{key}={width}")]).unwrap();
        baton_hmr::check_context_width(&load_config(2048)).unwrap();
        let error = baton_hmr::check_context_width(&load_config(7)).unwrap_err();
        assert!(
            error.to_string().contains(&format!("{key}: nothing reads")),
            "{error}"
        );
        // In a file, the same value only causes a warning.
        let from_file = Config::from_yaml(&load_config(7).to_yaml(), &[]).unwrap();
        baton_hmr::check_context_width(&from_file).unwrap();
    }
}
