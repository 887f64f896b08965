//! Recognizes the configs of models that Baton does not implement.

use crate::error::{Error, Result};
use crate::keys::ROOT_KEYS;
use crate::node::{Node, join_key};
use crate::schema::find_key_by_path;

/// A model, and the keys that only its configs have. `KEY=VALUE` also requires that value.
#[rustfmt::skip]
const SIGNATURES: &[(&str, &[&str])] = &[
    ("ScoreHMR's diffusion model", &["MODEL.DIFFUSION_PROCESS", "MODEL.DENOISING_MODEL"]),
    ("EgoHMR", &["CAM.FX_NORM_COEFF", "LOSS_WEIGHTS.V2V_MODE", "LOSS_WEIGHTS.KEYPOINTS_3D_FULL_MODE"]),
    ("TokenHMR", &["MODEL.SMPL_HEAD.TYPE=token", "MODEL.SMPL_HEAD.TOKENIZER", "MODEL.TOKENIZER_CHECKPOINT_PATH"]),
    ("AniMer's animal model (SMAL)", &["SMAL", "MODEL.SMAL_HEAD"]),
    ("HSMR's skeleton model (SKEL)", &["SKEL", "MODEL.SKEL_HEAD"]),
    ("SAM 3D Body", &["MODEL.MHR_HEAD", "MODEL.PERSON_HEAD"]),
    ("the video model of TRAM or HaWoR", &["MODEL.ST_MODULE", "MODEL.MOTION_MODULE"]),
    ("a model of CameraHMR other than experiment=camerahmr", &["DATASETS.DATASETS_AND_RATIOS"]),
    ("BEDLAM-CLIFF", &["DATASET.DATASETS_AND_RATIOS"]),
    ("separate keys for SMPL-X or SMPL+H (set SMPL.MODEL_PATH to its file)",
        &["SMPLX", "SMPLH", "MODEL.SMPLX_HEAD", "MODEL.SMPL_X_HEAD"]),
    ("ProHMR's lifting of 2D keypoints (`fcresnet`)", &["MODEL.BACKBONE.TYPE=fcresnet"]),
    ("another kind of head", &["MODEL.HEAD.TYPE"]),
    ("a decoder without its embedding", &[
        "MODEL.SMPL_HEAD.TRANSFORMER_DECODER.SKIP_TOKEN_EMBEDDING",
        "MODEL.MANO_HEAD.TRANSFORMER_DECODER.SKIP_TOKEN_EMBEDDING",
    ]),
];

/// Models whose code builds another network from the keys of HMR 2.0 or HaMeR, so that the
/// experiment's name may be the only evidence.
const MODEL_NAMES: [&str; 8] = [
    "WiLoR", "Hamba", "HaWoR", "EgoHMR", "ScoreHMR", "TokenHMR", "AniMer", "HSMR",
];

/// Fails if a key or the experiment's name selects an unsupported model.
pub(crate) fn reject_unsupported_model(root: &Node) -> Result<()> {
    reject_unsupported_name(root)?;
    for (model, signatures) in SIGNATURES {
        for signature in *signatures {
            let (key, expected) = (signature.split_once('='))
                .map_or((*signature, None), |(key, value)| (key, Some(value)));
            if let Some(node) = find_checked_value(root, key)
                && expected.is_none_or(|value| node.has_text(value))
            {
                return Err(build_error(node, key, model, ""));
            }
        }
    }
    let model_entries = root.find("MODEL").into_iter().flat_map(Node::entries);
    for (name, _) in model_entries.filter(|(_, node)| node.as_map().is_some()) {
        let key = join_key("MODEL", name);
        if name.to_uppercase().ends_with("_HEAD")
            && find_key_by_path(&ROOT_KEYS, &key).is_none()
            && let Some(node) = find_checked_value(root, &key)
        {
            return Err(build_error(node, &key, &format!("the head {name}"), ""));
        }
    }
    Ok(())
}

/// Fails if the first word of `exp_name` or `task_name` is the name of an unsupported model.
pub(crate) fn reject_unsupported_name(root: &Node) -> Result<()> {
    for key in ["exp_name", "task_name"] {
        let Some(node) = find_checked_value(root, key) else {
            continue;
        };
        let mut words = (node.as_text().unwrap_or_default()).split(|c: char| !c.is_alphabetic());
        let first_word = words.next().unwrap_or_default();
        if let Some(model) = (MODEL_NAMES.iter()).find(|name| name.eq_ignore_ascii_case(first_word))
        {
            let advice = format!(". To train one of those with these keys, change {key} here");
            return Err(build_error(node, key, model, &advice));
        }
    }
    Ok(())
}

/// The value of `key`, unless a run saved it or a custom task may implement it.
fn find_checked_value<'a>(root: &'a Node, key: &str) -> Option<&'a Node> {
    let is_custom = (root.find("MODEL.TASK")).is_some_and(|task| task.has_text("custom"));
    (root.find_set(key)).filter(|node| node.origin.is_user_input() && !is_custom)
}

fn build_error(node: &Node, key: &str, model: &str, advice: &str) -> Error {
    let message = format!(
        "asks for {model}, which Baton does not have; \
         it trains HMR's regressor, ProHMR, HMR 2.0, HaMeR and CameraHMR{advice}"
    );
    node.origin.build_error(key, message)
}
