//! Requests among the declared keys that the selected task, model or optimizer does not read.

use std::collections::HashSet;

use super::{KeyKind, Rule, build_error};
use crate::error::Error;
use crate::node::Node;
use crate::tasks::TASKS;
use crate::{Accumulate, BestMode, Config, Optimizer, Schedule, Settings, Task, scalar};

const VIT_KEYS: &str = "MODEL.BACKBONE.FORM MODEL.BACKBONE.DEPTH MODEL.BACKBONE.EMBED_DIM \
    MODEL.BACKBONE.NUM_HEADS MODEL.BACKBONE.PATCH_SIZE MODEL.BACKBONE.DROP_PATH_RATE \
    MODEL.BACKBONE.LAYER_SCALE MODEL.BACKBONE.NUM_REGISTERS MODEL.BACKBONE.NORM_EPSILON";

/// One rule for each key that not all built-in tasks read. A custom task may read any key.
fn list_task_rules(settings: &Settings) -> Vec<Rule> {
    let Some((_, schema)) = TASKS.iter().find(|(task, _)| *task == settings.model.task) else {
        return Vec::new();
    };
    let mut rules = Vec::new();
    for (owner, owner_schema) in TASKS {
        for &(pattern, selectors) in owner_schema.loss_weight_patterns {
            let (kind, condition) = (
                KeyKind::LossWeight(selectors),
                format!("MODEL.TASK: {owner}"),
            );
            rules.push(Rule::new(
                pattern,
                kind,
                *owner == settings.model.task,
                condition,
            ));
        }
        for &pattern in owner_schema.key_patterns {
            let readers = (TASKS.iter()).filter(|(_, other)| other.key_patterns.contains(&pattern));
            let reader_names = Vec::from_iter(readers.map(|(task, _)| task.as_str()));
            let mut condition = format!("MODEL.TASK: {}", reader_names.join(" or "));
            if let Some((_, key)) = schema
                .equivalent_keys
                .iter()
                .find(|(other, _)| *other == pattern)
            {
                condition += &format!("; see {key}");
            }
            let is_read = schema.key_patterns.contains(&pattern);
            rules.push(Rule::new(pattern, KeyKind::Other, is_read, condition));
        }
    }
    rules
}

/// The rules of the built-in tasks' models and data.
#[rustfmt::skip]
fn list_model_rules(settings: &Settings) -> Vec<Rule> {
    use KeyKind::Other;
    let Settings { model, train, datasets, .. } = settings;
    if model.task == Task::Custom {
        return Vec::new();
    }
    let is_vit = settings.vit().is_some();
    let has_pixel_keys = model.pixel_mean.is_some() || model.pixel_scale.is_some();
    let has_both_sides = model.resize_height.is_some() && model.resize_width.is_some();
    let shared_rules = [
        Rule::new(VIT_KEYS, Other, is_vit, "MODEL.BACKBONE.TYPE: vit"),
        Rule::new("MODEL.BACKBONE.NUM_LAYERS", Other, !is_vit, "MODEL.BACKBONE.TYPE: resnet; a ViT has MODEL.BACKBONE.DEPTH"),
        Rule::new("MODEL.BACKBONE.DROP_PATH_RATE", Other, !model.backbone.freeze, "MODEL.BACKBONE.FREEZE: false"),
        Rule::new("MODEL.BACKBONE.PRETRAINED_WEIGHTS", Other, model.weights.is_none(), "MODEL.WEIGHTS: null"),
        Rule::new("MODEL.IMAGE_SIZE", Other, !has_both_sides || model.task == Task::Hmr, "MODEL.RESIZE_HEIGHT or RESIZE_WIDTH: null"),
        Rule::new("MODEL.IMAGE_MEAN MODEL.IMAGE_STD", Other, !has_pixel_keys, "MODEL.PIXEL_MEAN and MODEL.PIXEL_SCALE: null"),
        Rule::new("MODEL.IMAGE_MEAN MODEL.IMAGE_STD MODEL.PIXEL_MEAN MODEL.PIXEL_SCALE", Other, !train.normalize_per_image,
            "TRAIN.NORMALIZE_PER_IMAGE: false"),
        Rule::new("DATASETS.CONFIG.FLIP_AUG_RATE", Other, datasets.config.do_flip || datasets.config.flip_aug_rate == 0.0,
            "DATASETS.CONFIG.DO_FLIP: true"),
        Rule::new("DATASETS.CONFIG.ALB_PROB", Other, datasets.config.use_alb, "DATASETS.CONFIG.USE_ALB: true"),
        Rule::new("DATASETS.CONFIG.OCCLUSION_AUG_RATE", Other, datasets.config.occluders.is_some(), "DATASETS.CONFIG.OCCLUDERS"),
    ];
    TASKS.iter().flat_map(|(_, schema)| (schema.list_rules)(settings)).chain(shared_rules).collect()
}

#[rustfmt::skip]
fn list_optimizer_rules(settings: &Settings) -> Vec<Rule> {
    let (train, kind) = (&settings.train, KeyKind::Optimizer);
    let backbone = &settings.model.backbone;
    let backbone_rule = |key, is_default: bool| {
        Rule::new(key, kind(&["MODEL.BACKBONE.FREEZE"]), !backbone.freeze || is_default, "MODEL.BACKBONE.FREEZE: false")
    };
    vec![
        Rule::new("TRAIN.MOMENTUM TRAIN.NESTEROV", kind(&["TRAIN.OPTIMIZER"]), train.optimizer == Optimizer::Sgd, "TRAIN.OPTIMIZER: sgd"),
        Rule::new("TRAIN.ADAM_BETAS TRAIN.ADAM_EPSILON", kind(&["TRAIN.OPTIMIZER"]),
            train.optimizer == Optimizer::AdamW || (train.adam_betas, train.adam_epsilon) == ([0.9, 0.999], 1e-8), "TRAIN.OPTIMIZER: adamw"),
        Rule::new("TRAIN.MIN_LR", kind(&["TRAIN.SCHEDULE"]), train.schedule != Schedule::Constant || train.min_lr == 0.0,
            "TRAIN.SCHEDULE: cosine or step"),
        Rule::new("TRAIN.NO_WEIGHT_DECAY", KeyKind::Other, train.weight_decay > 0.0 || train.no_weight_decay.is_empty(),
            "TRAIN.WEIGHT_DECAY above 0"),
        backbone_rule("TRAIN.BACKBONE_LR_MULTIPLIER", train.backbone_lr_multiplier == 1.0),
        backbone_rule("TRAIN.LAYER_DECAY", train.layer_decay == 1.0),
        backbone_rule("MODEL.BACKBONE.FREEZE_BLOCKS", backbone.freeze_blocks == 0),
        backbone_rule("MODEL.BACKBONE.FROZEN_STAGES", backbone.frozen_stages < 0),
        backbone_rule("MODEL.BACKBONE.FREEZE_STEPS", backbone.freeze_steps == 0),
        Rule::new("TRAIN.MAX_MEMORY_GB", KeyKind::Other, train.accumulate == Accumulate::Auto, "TRAIN.ACCUMULATE: auto"),
        Rule::new("DATASETS.VAL.*.LOSS_WEIGHT", kind(&[]), false, "an entry of DATASETS.TRAIN"),
        Rule::new("TRAIN.LR_STEPS TRAIN.LR_GAMMA", kind(&["TRAIN.SCHEDULE"]), train.schedule == Schedule::Step, "TRAIN.SCHEDULE: step"),
        Rule::new("TRAIN.WARMUP_STEPS", kind(&["TRAIN.WARMUP"]), train.warmup || train.warmup_steps == 0, "TRAIN.WARMUP: true"),
        Rule::new("TRAIN.CLIP_GRAD_VALUE", kind(&["TRAIN.CLIP_GRAD"]), train.clip_grad, "TRAIN.CLIP_GRAD: true"),
        Rule::new("TRAIN.CLIP_GRAD_VALUE", kind(&["TRAIN.GRAD_CLIP_VAL"]), train.grad_clip_val == 0.0, "TRAIN.GRAD_CLIP_VAL: 0"),
        Rule::new("TRAIN.CLIP_GRAD", KeyKind::Other, train.grad_clip_val == 0.0 || train.clip_grad, "TRAIN.GRAD_CLIP_VAL: 0"),
        Rule::new("TRAIN.NUM_EPOCHS", kind(&["GENERAL.TOTAL_STEPS"]), settings.general.total_steps.is_none(), "GENERAL.TOTAL_STEPS: null"),
    ]
}

#[rustfmt::skip]
fn list_validation_rules(settings: &Settings) -> Vec<Rule> {
    use KeyKind::Other;
    let (general, datasets) = (&settings.general, &settings.datasets);
    // A command that opens no dataset may have omitted both splits.
    let may_validate = !datasets.val.is_empty() || datasets.train.is_empty() || settings.model.task == Task::Custom;
    let has_early_stop = general.early_stop_validations > 0;
    vec![
        Rule::new("GENERAL.BEST_METRIC", Other, may_validate, "DATASETS.VAL"),
        Rule::new("GENERAL.BEST_MODE", Other, general.best_metric.is_some() || general.best_mode == BestMode::Auto, "GENERAL.BEST_METRIC"),
        Rule::new("GENERAL.EARLY_STOP_VALIDATIONS", Other, !has_early_stop || may_validate && general.val_steps > 0,
            "DATASETS.VAL, and GENERAL.VAL_STEPS above 0"),
    ]
}

/// Why the override `node` at `key` has no effect, for keys that matter only with certain values.
fn describe_unused_value(settings: &Settings, key: &str, node: &Node) -> Option<&'static str> {
    let integer = node.as_text().and_then(scalar::parse_integer);
    match Vec::from_iter(key.split('.'))[..] {
        ["SMPL" | "MANO", "DATA_DIR"] => Some("no path refers to it with `${...}`"),
        ["DATASETS", "VAL", .., "WEIGHT"] if integer != Some(1) => {
            Some("validation uses each sample once; see NUM_SAMPLES")
        }
        ["DATASETS", "USE_SKIMAGE_ANTIALIAS"] if !settings.datasets.use_skimage_antialias => {
            Some("crops are always antialiased")
        }
        _ => None,
    }
}

/// An error for each request in `root` that is not read under `settings`. A key among
/// `referenced_paths` takes effect through the keys that refer to it.
pub(crate) fn find_inactive_requests(
    settings: &Settings,
    root: &Node,
    referenced_paths: &HashSet<String>,
) -> Vec<Error> {
    let rules: Vec<_> = [
        list_task_rules,
        list_model_rules,
        list_optimizer_rules,
        list_validation_rules,
    ]
    .iter()
    .flat_map(|list_rules| list_rules(settings))
    .collect();
    let check_leaf = |(path, node): (Vec<&str>, &Node)| {
        let key = path.join(".");
        let upper_key = key.to_uppercase();
        if referenced_paths.contains(&upper_key) {
            return None;
        }
        let is_violated = |rule: &&Rule| rule.is_unread(&path) && rule.is_request(&key, node, root);
        if let Some(rule) = rules.iter().find(is_violated) {
            let cause = format!("it takes effect only with {}", rule.condition);
            return Some(build_error(node, &key, &cause));
        }
        let is_checked =
            node.origin.is_override() && !node.is_unset() && settings.model.task != Task::Custom;
        let cause = describe_unused_value(settings, &upper_key, node).filter(|_| is_checked)?;
        Some(build_error(node, &key, cause))
    };
    root.list_leaves()
        .into_iter()
        .filter_map(check_leaf)
        .collect()
}

impl Config {
    /// The keys that differ from their defaults, and that only tasks other than `MODEL.TASK` read.
    pub fn list_other_task_keys(&self) -> Vec<String> {
        let rules = list_task_rules(self);
        let defaults = Self::from_yaml("{}", &[]).expect("the defaults are valid");
        let changed_keys = (self.list_differences(&defaults).into_iter()).map(|change| change.key);
        changed_keys
            .filter(|key| {
                (rules.iter()).any(|rule| rule.is_unread(&Vec::from_iter(key.split('.'))))
            })
            .collect()
    }
}
