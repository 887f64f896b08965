//! `DATASETS.EXIF_ORIENTATION`, which 0.2.0 saved as false where it is now unset.

use baton_config::Config;

fn load_config(value: &str) -> Config {
    Config::from_yaml("{}", &[format!("DATASETS.EXIF_ORIENTATION={value}")]).unwrap()
}

#[test]
fn a_resume_may_change_between_unset_and_false_only() {
    for (saved, current, conflict_count) in [
        ("false", "null", 0),
        ("null", "false", 0),
        ("null", "true", 1),
        ("true", "false", 1),
    ] {
        let conflicts = load_config(current).list_resume_conflicts(&load_config(saved), false);
        assert_eq!(conflicts.len(), conflict_count, "{saved} to {current}");
    }
}

#[test]
fn an_upstream_config_ignores_exif_unless_it_is_overridden() {
    for (overrides, expected) in [
        (vec![], false),
        (vec!["DATASETS.EXIF_ORIENTATION=true".into()], true),
    ] {
        let config = Config::from_yaml("TRAIN: {LOSS_REDUCTION: mean}", &overrides).unwrap();
        assert_eq!(config.datasets.exif_orientation, Some(expected));
    }
}
