//! The log messages about the config at the start of a command.

use baton_config::Config;

/// Logs the notes on `config`, and the keys that nothing has read by now.
pub fn log_config_warnings(config: &Config) {
    for note in config.list_warnings() {
        log::info!("note: {note}");
    }
    let mut unread_keys = [config.list_unread_keys(), config.list_other_task_keys()].concat();
    unread_keys.sort();
    unread_keys.dedup();
    if !unread_keys.is_empty() {
        log::warn!("nothing reads these keys: {}", unread_keys.join(", "));
    }
}
