//! Hydra's `defaults` lists. The expected trees are the output of Hydra 1.3's `hydra.compose` for these files.

use serde_json::{Value, json};

use crate::assert_error;
use crate::files::{create_directory, load_from_directory};

#[rustfmt::skip]
const PROJECT: &[(&str, &str)] = &[
    ("train.yaml", "defaults: [_self_, data: mix, opt: sgd, experiment: null, optional local: mine]\nwho: top"),
    ("data/mix.yaml", "# @package _global_\ndefaults: [/filters: low]\nsets: {a: 1}"),
    ("data/other.yaml", "# @package _global_\nsets: {b: 2}"),
    ("filters/low.yaml", "# @package sets\nlow: 1"),
    ("filters/high.yaml", "# @package sets\nhigh: 1"),
    ("opt/sgd.yaml", "defaults: [rate: slow]\nsgd: 1"),
    ("opt/adam.yaml", "adam: 1"),
    ("opt/lion.yaml", "lion: 1"),
    ("opt/rate/slow.yaml", "slow: 1"),
    ("opt/rate/fast.yaml", "fast: 1"),
    ("experiment/base.yaml", "# @package _global_\nground: 1"),
    ("experiment/swap.yaml", "# @package _global_\ndefaults: [base, override /data: other, override /opt: adam]\nwho: swap"),
    ("experiment/deep.yaml", "# @package _global_\ndefaults: [override /filters: high, override /opt/rate: fast]"),
    ("experiment/sub/inner.yaml", "# @package _global_\ndefaults: [base]\nwho: inner"),
    ("experiment/places.yaml", "# @package _global_\ndefaults: [/opt@second: adam, /opt/lion, /opt/adam@_global_.x.y, /hooks: [a, b]]"),
    ("hooks/a.yaml", "a: 1"),
    ("hooks/b.yaml", "b: 1"),
    ("debug/on.yaml", "# @package _global_\ndefaults: [override /opt: lion]\nwho: debug"),
    ("debug/header.yaml", "# @package _global_.p.q\nz: 1"),
];

#[test]
fn choices_compose_as_in_hydra() {
    let directory = create_directory(PROJECT);
    let (sets, opt) = (
        json!({"low": 1, "a": 1}),
        json!({"rate": {"slow": 1}, "sgd": 1}),
    );
    #[rustfmt::skip]
    let cases = [
        ("", json!({"who": "top", "sets": sets, "opt": opt})),
        ("experiment=swap", json!({"who": "swap", "sets": {"b": 2}, "opt": {"adam": 1}, "ground": 1})),
        ("experiment=swap opt=lion", json!({"who": "swap", "sets": {"b": 2}, "opt": {"lion": 1}, "ground": 1})),
        ("experiment=deep", json!({"who": "top", "sets": {"high": 1, "a": 1}, "opt": {"rate": {"fast": 1}, "sgd": 1}})),
        ("filters=high", json!({"who": "top", "sets": {"high": 1, "a": 1}, "opt": opt})),
        ("opt/rate=fast", json!({"who": "top", "sets": sets, "opt": {"rate": {"fast": 1}, "sgd": 1}})),
        ("experiment=sub/inner", json!({"who": "inner", "sets": sets, "opt": opt, "ground": 1})),
        ("experiment=places opt@second=lion opt=adam", json!({"who": "top", "sets": sets, "opt": {"adam": 1, "lion": 1},
            "second": {"lion": 1}, "x": {"y": {"adam": 1}}, "hooks": {"a": 1, "b": 1}})),
        ("+debug=on experiment=swap", json!({"who": "debug", "sets": {"b": 2}, "opt": {"lion": 1}, "ground": 1})),
        ("+debug=header", json!({"who": "top", "sets": sets, "opt": opt, "p": {"q": {"z": 1}}})),
        ("+hooks=[a,b]", json!({"who": "top", "sets": sets, "opt": opt, "hooks": {"a": 1, "b": 1}})),
        ("~opt ~who", json!({"sets": sets})),
    ];
    for (arguments, expected) in cases {
        let overrides: Vec<_> = arguments.split_whitespace().collect();
        let config = load_from_directory(&directory, "train.yaml", &overrides).unwrap();
        let mut tree: Value = serde_json::from_str(&config.to_json()).unwrap();
        (tree.as_object_mut().unwrap()).retain(|name, _| name.starts_with(char::is_lowercase));
        assert_eq!(tree, expected, "{arguments}");
    }
}

#[test]
fn lists_that_hydra_rejects_are_rejected() {
    for (list, substring) in [
        (
            "[opt: adma]",
            "`opt/adma` is not in the config's directory; expected `adam.yaml`, `lion.yaml` or `sgd.yaml`",
        ),
        ("[opt: '???']", "`opt=NAME`"),
        ("[optional opt: '${data}']", "a literal file name"),
        ("[{opt: adam, data: mix}]", "after each dash"),
        (
            "[experiment: swap, data: mix]",
            "`data` is chosen after this override",
        ),
    ] {
        let text = format!("defaults: {list}");
        let directory = create_directory(&[PROJECT, &[("bad.yaml", &text)]].concat());
        assert_error(
            load_from_directory(&directory, "bad.yaml", &[]),
            &[": defaults: ", substring],
        );
    }
    let directory = create_directory(PROJECT);
    assert_error(
        load_from_directory(&directory, "train.yaml", &["+debug=of"]),
        &["`on.yaml`"],
    );
    assert_error(
        load_from_directory(&directory, "train.yaml", &["~missing"]),
        &["cannot be removed"],
    );
}

#[test]
fn lists_work_with_batons_files_too() {
    let files = [
        (
            "child.yaml",
            "BASE: train.yaml\ndefaults: [common/rates, weights@LOSS_WEIGHTS: body]",
        ),
        ("common/rates.yaml", "TRAIN: {LR: 7}"),
        ("weights/body.yaml", "BODY_POSE: 1"),
        ("weights/hand.yaml", "HAND_POSE: 2"),
    ];
    let directory = create_directory(&[PROJECT, &files].concat());
    let config =
        load_from_directory(&directory, "child.yaml", &["weights=hand", "data=other"]).unwrap();
    assert_eq!((config.train.lr, config.loss_weights.body_pose), (7.0, 2.0));
    assert_eq!(config.get("sets").unwrap(), Some(json!({"b": 2})));

    let standalone = load_from_directory(&directory, "experiment/swap.yaml", &[]).unwrap();
    assert_eq!(standalone.get("opt").unwrap(), Some(json!({"adam": 1})));
}
