//! The environment variables of `huggingface_hub`, and those that select a proxy.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result};
use ureq::Proxy;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Keeps a deadline within the range of `Instant`.
const MAX_TIMEOUT_SECONDS: f64 = 1e9;

/// An empty variable counts as unset.
fn read_variable(name: &str) -> Option<String> {
    let value = env::var(name).ok()?.trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn is_enabled(name: &str) -> bool {
    read_variable(name)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Expands `~` and `$NAME`, as Python does.
fn read_path(name: &str) -> Option<PathBuf> {
    let value = read_variable(name)?;
    let get_home = || env::home_dir()?.into_os_string().into_string().ok();
    let expanded =
        shellexpand::full_with_context_no_errors(&value, get_home, |name| env::var(name).ok());
    Some(expanded.as_ref().into())
}

fn find_hub_home() -> Option<PathBuf> {
    read_path("HF_HOME").or_else(|| {
        let parent = read_path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        Some(parent?.join("huggingface"))
    })
}

pub fn find_cache_directory() -> Result<PathBuf> {
    read_path("HF_HUB_CACHE")
        .or_else(|| read_path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(find_hub_home()?.join("hub")))
        .context("none of HF_HUB_CACHE, HF_HOME and HOME is set")
}

/// The variable that forbids requests, if any does.
pub fn find_offline_variable() -> Option<&'static str> {
    (["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter())
        .find(|name| read_variable(name).is_some())
        .filter(|name| is_enabled(name))
}

/// The hub's URL, without a trailing slash.
pub fn read_endpoint() -> String {
    let endpoint = read_variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
    endpoint.trim_end_matches('/').into()
}

pub fn read_token() -> Result<Option<String>> {
    if is_enabled("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    if let Some(token) = read_variable("HF_TOKEN").or(read_variable("HUGGING_FACE_HUB_TOKEN")) {
        return Ok(Some(token));
    }
    let Some(path) = read_path("HF_TOKEN_PATH").or_else(|| Some(find_hub_home()?.join("token")))
    else {
        return Ok(None);
    };
    match fs::read_to_string(&path) {
        Ok(text) => Ok(Some(text.trim().to_owned()).filter(|token| !token.is_empty())),
        // In a shared HF_HOME, the file may belong to another user.
        Err(error)
            if [io::ErrorKind::NotFound, io::ErrorKind::PermissionDenied]
                .contains(&error.kind()) =>
        {
            Ok(None)
        }
        Err(error) => Err(error).with_context(|| format!("cannot read the token in {path:?}")),
    }
}

/// The variable `name`, in seconds.
pub fn read_timeout(name: &str) -> Result<Duration> {
    let Some(text) = read_variable(name) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let seconds = (text.parse::<f64>().ok().filter(|&seconds| seconds > 0.0))
        .with_context(|| format!("{name} is {text:?}, expected a number of seconds above 0"))?;
    Ok(Duration::from_secs_f64(seconds.min(MAX_TIMEOUT_SECONDS)))
}

/// The proxy for URLs of `scheme`, with the precedence of curl and Python. ureq's own prefers
/// `ALL_PROXY`, and ignores the scheme.
pub fn read_proxy(scheme: &str) -> Result<Option<Proxy>> {
    let read_either_case = |prefix: &str| {
        let name = format!("{prefix}_proxy");
        let spellings = [name.to_lowercase(), name.to_uppercase()];
        (spellings.into_iter()).find_map(|name| Some((read_variable(&name)?, name)))
    };
    let Some((url, name)) = read_either_case(scheme).or_else(|| read_either_case("all")) else {
        return Ok(None);
    };
    // The error omits `url`, which may contain a password.
    let format_error = || format!("{name} is not a proxy's URL, such as http://HOST:PORT");
    let parsed = Proxy::new(&url).with_context(format_error)?;
    let mut builder = (Proxy::builder(parsed.protocol()).host(parsed.host())).port(parsed.port());
    if let Some(username) = parsed.username() {
        builder = (builder.username(username)).password(parsed.password().unwrap_or_default());
    }
    let excluded_hosts = read_either_case("no").unwrap_or_default().0;
    for host in excluded_hosts.split(',').map(str::trim) {
        // A domain also excludes its subdomains.
        builder = builder.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    builder.build().map(Some).with_context(format_error)
}
