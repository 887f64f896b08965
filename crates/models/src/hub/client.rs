//! The two requests to the hub: HEAD for a file's commit and checksum, and GET for its content.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::checksum::verify_file;
use super::retry::{Failure, run_with_retries};
use super::{environment, is_commit_hash, is_valid_name};

const MAX_REDIRECT_COUNT: u32 = 10;
const BUFFER_BYTES: usize = 1 << 18;
const PROXY_HINT: &str = "is it a proxy's page, or is HF_ENDPOINT wrong?";

/// The hub's description of a file.
pub struct FileMetadata {
    pub commit: String,
    pub etag: String,
    size: Option<u64>,
}

pub enum Lookup {
    Found(FileMetadata),
    /// The revision exists, and lacks the file. A mirror may omit the commit.
    Missing {
        commit: Option<String>,
    },
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    /// The scheme and the authority of `endpoint`. No other origin receives the token.
    origin: String,
    token: Option<String>,
    metadata_timeout: Duration,
    download_timeout: Duration,
}

fn get_header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn get_commit(response: &Response<Body>) -> Option<String> {
    let commit = get_header(response, "X-Repo-Commit").filter(|commit| is_commit_hash(commit));
    commit.map(String::from)
}

/// The scheme and the authority of an absolute URL.
fn parse_origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
}

fn parse_metadata(response: &Response<Body>) -> Option<FileMetadata> {
    let etag = get_header(response, "X-Linked-ETag").or(get_header(response, "ETag"))?;
    let etag = etag.trim_start_matches("W/").trim_matches('"');
    let body_size =
        get_header(response, "Content-Length").filter(|_| response.status().is_success());
    Some(FileMetadata {
        commit: get_commit(response)?,
        etag: is_valid_name(etag).then(|| etag.into())?,
        size: (get_header(response, "X-Linked-Size").or(body_size))
            .and_then(|size| size.parse().ok()),
    })
}

/// Classifies a response that has an error status.
fn classify_status(response: &Response<Body>) -> Failure {
    let status = response.status();
    let reason = get_header(response, "X-Error-Message").or(get_header(response, "X-Error-Code"));
    let message = format!(
        "the response is {status}{}",
        reason.map_or(String::new(), |reason| format!(" ({reason})"))
    );
    match status.as_u16() {
        408 | 429 | 500.. => Failure::Transient {
            error: anyhow!(message),
            delay: (get_header(response, "Retry-After").and_then(|text| text.parse().ok()))
                .map(Duration::from_secs),
        },
        // The hub does not reveal whether a private repository exists.
        401 | 403 => Failure::Permanent(anyhow!(
            "{message}; check the repository's name, and if it is private or gated, set HF_TOKEN to \
             a token with access to it"
        )),
        _ => Failure::Permanent(anyhow!(message)),
    }
}

impl Client {
    pub fn from_environment() -> Result<Self> {
        let endpoint = environment::read_endpoint();
        let origin = parse_origin(&endpoint).with_context(|| {
            format!("HF_ENDPOINT is {endpoint:?}, expected a URL such as https://huggingface.co")
        })?;
        let (scheme, _) = origin.split_once(':').expect("an origin has a scheme");
        let tls_config = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls_config.build())
            .proxy(environment::read_proxy(scheme)?)
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint,
            origin,
            token: environment::read_token()?,
            metadata_timeout: environment::read_timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: environment::read_timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }

    pub fn format_url(&self, repository_id: &str, revision: &str, file_name: &str) -> String {
        let revision = revision.replace('/', "%2F");
        format!(
            "{}/{repository_id}/resolve/{revision}/{file_name}",
            self.endpoint
        )
    }

    /// `timeout` limits each wait for the server, and not the duration of a transfer.
    fn send_request(
        &self,
        mut request: RequestBuilder<WithoutBody>,
        timeout: Duration,
        max_redirect_count: u32,
    ) -> Result<Response<Body>, Failure> {
        let origin = (request.uri_ref()).and_then(|uri| parse_origin(&uri.to_string()));
        if let Some(token) = &self.token
            && origin.as_ref() == Some(&self.origin)
        {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let config = (request.header("Accept-Encoding", "identity").config())
            .max_redirects(max_redirect_count)
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        config.build().call().map_err(|error| {
            use ureq::Error::*;
            match error {
                BadUri(_) | Http(_) | Rustls(_) | Tls(_) | TooManyRedirects => {
                    Failure::Permanent(error.into())
                }
                _ => Failure::Transient {
                    error: error.into(),
                    delay: None,
                },
            }
        })
    }

    pub fn read_metadata(&self, url: &str) -> Result<Lookup> {
        run_with_retries(|| self.try_read_metadata(url.into()))
    }

    /// Follows redirects only until a response has the metadata, since the file server's has none.
    fn try_read_metadata(&self, mut url: String) -> Result<Lookup, Failure> {
        for _ in 0..MAX_REDIRECT_COUNT {
            let response = self.send_request(self.agent.head(&url), self.metadata_timeout, 0)?;
            let status = response.status();
            if status == StatusCode::NOT_FOUND
                && get_header(&response, "X-Error-Code").is_none_or(|code| code == "EntryNotFound")
            {
                let commit = get_commit(&response);
                return Ok(Lookup::Missing { commit });
            }
            if !status.is_success() && !status.is_redirection() {
                return Err(classify_status(&response));
            }
            if status.is_success() || get_header(&response, "X-Linked-ETag").is_some() {
                let metadata = parse_metadata(&response).with_context(|| {
                    format!("the response has no valid X-Repo-Commit and ETag; {PROXY_HINT}")
                })?;
                return Ok(Lookup::Found(metadata));
            }
            let location = get_header(&response, "Location").unwrap_or_default();
            url = match location.starts_with('/') {
                true => parse_origin(&url).unwrap_or_default() + location,
                false => location.into(),
            };
        }
        Err(anyhow!("there are more than {MAX_REDIRECT_COUNT} redirects").into())
    }

    /// Completes `file`, which may have the start of the content already, and verifies it.
    pub fn download(&self, url: &str, metadata: &FileMetadata, file: &File) -> Result<()> {
        run_with_retries(|| self.try_download(url, metadata.size, file))?;
        verify_file(file, &metadata.etag, metadata.size)
    }

    fn try_download(&self, url: &str, size: Option<u64>, file: &File) -> Result<(), Failure> {
        let received_bytes = file.metadata().context("cannot read the cache")?.len();
        if size.is_some_and(|size| received_bytes >= size) {
            return Ok(());
        }
        let mut request = self.agent.get(url);
        if received_bytes > 0 {
            request = request.header("Range", format!("bytes={received_bytes}-"));
        }
        let response = self.send_request(request, self.download_timeout, MAX_REDIRECT_COUNT)?;
        let mut offset = match response.status() {
            StatusCode::PARTIAL_CONTENT => received_bytes,
            // A server may ignore the range.
            StatusCode::OK => 0,
            StatusCode::RANGE_NOT_SATISFIABLE => return Ok(()),
            _ => return Err(classify_status(&response)),
        };
        if response.body().mime_type() == Some("text/html") {
            return Err(anyhow!("the response is an HTML page; {PROXY_HINT}").into());
        }
        let (mut reader, mut buffer) = (response.into_body().into_reader(), vec![0; BUFFER_BYTES]);
        let error = loop {
            match reader.read(&mut buffer) {
                Ok(0) if size.is_none() => return Ok(()),
                Ok(0) => break anyhow!("the response ends early"),
                Ok(byte_count) => {
                    (file.write_all_at(&buffer[..byte_count], offset))
                        .context("cannot write to the cache")?;
                    offset += byte_count as u64;
                }
                Err(error) => break error.into(),
            }
            if size.is_some_and(|size| offset >= size) {
                return Ok(());
            }
        };
        let error = error.context(format!("the transfer stopped at byte {offset}"));
        Err(match offset > received_bytes {
            true => Failure::Interrupted(error),
            false => Failure::Transient { error, delay: None },
        })
    }
}
