//! Fetches files from the Hugging Face Hub, with the environment variables and the cache of Python's
//! `huggingface_hub`.
//!
//! A branch is resolved to a commit once. From then on the cache answers without a request, so all
//! files come from one commit, and a compute node needs no network.
//!
//! The `hf-hub` crate is not used: for one HEAD and one GET request it would add an asynchronous
//! runtime and the Xet client, 240 crates in all.

mod cache;
mod checksum;
mod client;
mod environment;
mod retry;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use cache::RepositoryCache;
use client::{Client, Lookup};

/// The prefix of a location on the hub.
pub const SCHEME: &str = "hf://";

/// Whether `name` is safe as one component of both a path and a URL.
fn is_valid_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && (name.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn is_hexadecimal(text: &str, digit_count: usize) -> bool {
    text.len() == digit_count
        && (text.bytes()).all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_commit_hash(revision: &str) -> bool {
    is_hexadecimal(revision, 40)
}

/// One revision of a model repository.
struct Repository<'a> {
    /// `OWNER/NAME`.
    id: &'a str,
    /// A branch, a tag or a commit hash.
    revision: &'a str,
    cache: RepositoryCache,
}

impl<'a> Repository<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        ensure!(
            id.split('/').count() == 2
                && id.split('/').chain(revision.split('/')).all(is_valid_name),
            "expected hf://OWNER/NAME or hf://OWNER/NAME@REVISION, such as hf://timm/resnet18.a1_in1k"
        );
        let cache = RepositoryCache::new(&environment::find_cache_directory()?, id);
        Ok(Self {
            id,
            revision,
            cache,
        })
    }

    fn find_cached_file(&self, file_name: &str) -> Option<PathBuf> {
        (self.cache).find_file(&self.cache.find_commit(self.revision)?, file_name)
    }

    fn fetch_file(&self, file_name: &str) -> Result<Option<PathBuf>> {
        ensure!(
            file_name.split('/').all(is_valid_name),
            "{file_name:?} is not a valid file name in a repository"
        );
        if let Some(path) = self.find_cached_file(file_name) {
            return Ok(Some(path));
        }
        let cached_commit = self.cache.find_commit(self.revision);
        let cached_commit = cached_commit.as_deref();
        if cached_commit.is_some_and(|commit| self.cache.is_marked_missing(commit, file_name)) {
            return Ok(None);
        }
        let cache_directory = self.cache.directory.display();
        if let Some(variable) = environment::find_offline_variable() {
            bail!(
                "{variable} is set, and {cache_directory} has no {file_name} of revision {}; run \
                 `baton check` without it, on a machine that has network access and shares this cache",
                self.revision
            );
        }
        self.download_file(cached_commit, file_name)
            .with_context(|| format!("cannot download {file_name} to {cache_directory}"))
    }

    fn download_file(
        &self,
        cached_commit: Option<&str>,
        file_name: &str,
    ) -> Result<Option<PathBuf>> {
        let (client, cache) = (Client::from_environment()?, &self.cache);
        let url = client.format_url(self.id, cached_commit.unwrap_or(self.revision), file_name);
        let metadata = match client.read_metadata(&url).with_context(|| url.clone())? {
            Lookup::Found(metadata) => metadata,
            Lookup::Missing { commit } => {
                if let Some(commit) = commit.as_deref() {
                    // The marker only saves a request, so a read-only cache is no error.
                    _ = (cache.mark_missing(commit, file_name))
                        .and_then(|()| cache.write_reference(self.revision, commit));
                }
                return Ok(None);
            }
        };
        cache.add_blob(&metadata.etag, |file| {
            log::info!("Downloading {file_name} of {SCHEME}{}", self.id);
            client.download(&url, &metadata, file).context(url)
        })?;
        let commit = cached_commit.unwrap_or(&metadata.commit);
        let path = cache.link_file(commit, file_name, &metadata.etag)?;
        cache.write_reference(self.revision, commit)?;
        Ok(Some(path))
    }
}

/// The local path of a file of `repository`, which is `OWNER/NAME` or `OWNER/NAME@REVISION`. The file
/// is downloaded unless Baton or Python has cached it. `None` if the repository has no such file.
pub fn fetch_file(repository: &str, file_name: &str) -> Result<Option<PathBuf>> {
    Repository::parse(repository)?.fetch_file(file_name)
}

/// [`fetch_file`] for the first of the alternative `file_names` that is cached, or else for the first
/// that the repository has.
pub fn fetch_any_file(repository: &str, file_names: &[&str]) -> Result<Option<PathBuf>> {
    let repository = Repository::parse(repository)?;
    if let Some(path) = (file_names.iter()).find_map(|name| repository.find_cached_file(name)) {
        return Ok(Some(path));
    }
    (file_names.iter())
        .find_map(|name| repository.fetch_file(name).transpose())
        .transpose()
}
