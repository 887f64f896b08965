//! The limits of size and nesting, from both sides.

use baton_config::Config;

use crate::errors::assert_rejected;
use crate::files::{create_directory, load_from_directory};
use crate::{assert_error, load_yaml};

#[test]
fn nesting_is_limited() {
    let nest_lists = |depth| format!("A: {}{}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(
        load_yaml(&load_yaml(&nest_lists(31), &[]).to_yaml(), &[]).list_unread_keys(),
        ["A"]
    );
    assert_rejected(&nest_lists(32), &["32 levels"]);
    assert!(Config::from_yaml(&nest_lists(100_000), &[]).is_err());
    assert_error(
        Config::from_yaml("", &[format!("{}A=1", "A.".repeat(32))]),
        &["32 levels"],
    );

    let nest_braces = |depth| {
        let urls = format!("{}a,b{}", "{".repeat(depth), "}".repeat(depth));
        format!("DATASETS: {{VAL: {{A: {{TYPE: ImageDataset, URLS: '{urls}'}}}}}}")
    };
    load_yaml(&nest_braces(32), &[]);
    assert_rejected(
        &nest_braces(2000),
        &["<yaml>:1: DATASETS.VAL.A.URLS", "32 levels"],
    );
}

#[test]
fn a_key_is_limited_in_any_composition() {
    let name = "k".repeat(300);
    load_yaml(
        &load_yaml(&format!("{name}: {{{}: 1}}", &name[..211]), &[]).to_yaml(),
        &[],
    );
    for yaml in [
        format!("{name}: {{{name}: 1}}"),
        format!("A: &a {{{name}: 1}}\n{name}: *a"),
        format!("A: {{{name}: 1}}\n{name}: ${{A}}"),
    ] {
        assert_rejected(&yaml, &["more than 512 bytes"]);
    }
    let directory = create_directory(&[("long.toml", &format!("{name}.{name} = 1"))]);
    assert_error(
        load_from_directory(&directory, "long.toml", &[]),
        &["long.toml:1", "512 bytes"],
    );
}

#[test]
fn sizes_and_copies_are_limited() {
    assert_rejected(&"#".repeat((16 << 20) + 1), &["16 MiB"]);
    let doubling: String = (1..30)
        .map(|i| format!("K{i}: &k{i} [*k{0}, *k{0}]\n", i - 1))
        .collect();
    assert_rejected(&format!("K0: &k0 x\n{doubling}"), &["aliases expand"]);

    let large = format!("defaults: [large]\n#{}", "x".repeat(1 << 20));
    let directory = create_directory(&[("large.yaml", &large)]);
    assert_error(
        load_from_directory(&directory, "large.yaml", &[]),
        &["16 MiB", "cycle"],
    );
}

/// iNaturalist has 10,000 classes with names of about this length.
#[test]
fn a_run_with_many_classes_can_read_its_saved_config() {
    let create_names = |count| {
        (0..count)
            .map(|i| format!("class_{i:0100}"))
            .collect::<Vec<_>>()
    };
    let config = load_yaml("", &[])
        .with("MODEL.CLASSES", create_names(10_000).into())
        .unwrap();
    assert_eq!(
        load_yaml(&config.to_yaml(), &[]).model.classes,
        create_names(10_000)
    );
    assert_error(
        config.with("MODEL.CLASSES", create_names(160_000).into()),
        &["too large to resume"],
    );
}
