//! A model hub on loopback, with scripted faults.
//!
//! Like the real one, it redirects a request for weights to a file server on another host name.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const FIRST_COMMIT: &str = "1111111111111111111111111111111111111111";
pub const SECOND_COMMIT: &str = "2222222222222222222222222222222222222222";

type Files = HashMap<String, Vec<u8>>;

/// What happens to one request for the content of weights.
#[derive(Clone, Copy)]
pub enum Fault {
    Status(u16),
    /// The connection closes after this many bytes of the body.
    Disconnect(usize),
    /// Nothing follows this many bytes of the body, until the client closes the connection.
    Stall(usize),
    IgnoreRange,
    FlipBit,
    HtmlPage,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    /// By lowercase name.
    pub headers: HashMap<String, String>,
}

#[derive(Default)]
pub struct HubState {
    pub commits: HashMap<&'static str, Files>,
    /// The commit of each branch and tag, by percent-encoded name.
    pub references: HashMap<&'static str, &'static str>,
    pub faults: VecDeque<Fault>,
    pub required_token: Option<&'static str>,
    /// Every response is a login page.
    pub is_captive_portal: bool,
    pub requests: Vec<Request>,
}

/// Serves the repository `timm/mock`, and redirects `timm/renamed` to it. It is also an HTTP proxy for
/// itself.
pub struct MockHub {
    pub port: u16,
    state: Arc<Mutex<HubState>>,
}

impl MockHub {
    /// `files` are those of [`FIRST_COMMIT`], which is the branch `main`.
    pub fn start(files: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>) -> Self {
        let files = (files.into_iter()).map(|(name, content)| (name.into(), content));
        let state = Arc::new(Mutex::new(HubState {
            commits: [(FIRST_COMMIT, files.collect())].into(),
            references: [("main", FIRST_COMMIT)].into(),
            ..HubState::default()
        }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, server_state) = (listener.local_addr().unwrap().port(), state.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = server_state.clone();
                std::thread::spawn(move || serve_connection(stream, &state, port));
            }
        });
        Self { port, state }
    }

    pub fn lock_state(&self) -> MutexGuard<'_, HubState> {
        self.state.lock().unwrap()
    }

    /// Returns the requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.lock_state().requests)
    }

    /// Directs `command` to this hub, without any other hub or proxy variable.
    pub fn connect(&self, command: &mut Command, hub_home: &Path) {
        for (name, _) in std::env::vars_os() {
            let upper_name = name.to_string_lossy().to_uppercase();
            let prefixes = ["HF_", "HUGGING", "TRANSFORMERS_"];
            if upper_name.ends_with("_PROXY") || prefixes.iter().any(|p| upper_name.starts_with(p))
            {
                command.env_remove(name);
            }
        }
        command
            .env("HF_ENDPOINT", format!("http://127.0.0.1:{}/", self.port))
            .env("HF_HOME", hub_home)
            .env("HF_HUB_ETAG_TIMEOUT", "600")
            .env("HF_HUB_DOWNLOAD_TIMEOUT", "600")
            .env_remove("HF_HUB_OFFLINE");
    }
}

#[derive(Default)]
struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

impl Response {
    fn new(status: u16, headers: impl Into<String>) -> Self {
        Self {
            status,
            headers: headers.into(),
            ..Self::default()
        }
    }

    fn create_html_page() -> Self {
        Self {
            body: b"<html>Log in</html>".into(),
            ..Self::new(200, "Content-Type: text/html\r\n")
        }
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let mut lines = lines.take_while(|line| !line.is_empty());
    let first_line = lines.next()?;
    let mut words = first_line.split(' ').map(String::from);
    let parse_header = |line: String| {
        let (name, value) = line.split_once(": ")?;
        Some((name.to_lowercase(), value.into()))
    };
    Some(Request {
        method: words.next()?,
        target: words.next()?,
        headers: lines.filter_map(parse_header).collect(),
    })
}

fn serve_connection(mut stream: TcpStream, state: &Mutex<HubState>, port: u16) -> Option<()> {
    let request = read_request(&stream)?;
    state.lock().unwrap().requests.push(request.clone());
    if request.method == "CONNECT" {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").ok()?;
        return serve_connection(stream, state, port);
    }
    let response = route_request(&request, &mut state.lock().unwrap(), port);
    let Response {
        status,
        headers,
        body,
        fault,
    } = response;
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} \r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    let sent_length = match fault {
        _ if request.method == "HEAD" => 0,
        Some(Fault::Disconnect(length) | Fault::Stall(length)) => length,
        _ => length,
    };
    (stream.write_all(&[head.as_bytes(), &body[..sent_length]].concat())).ok()?;
    if let Some(Fault::Stall(_)) = fault {
        stream.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}

fn format_hash(hash: &[u8]) -> String {
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn route_request(request: &Request, state: &mut HubState, port: u16) -> Response {
    // A request to a proxy has an absolute URL.
    let path = match request.target.strip_prefix("http://") {
        Some(url) => &url[url.find('/').unwrap()..],
        None => &request.target,
    };
    let authorization = request.headers.get("authorization");
    let is_authorized = (state.required_token)
        .is_none_or(|token| authorization == Some(&format!("Bearer {token}")));
    match path.split('/').collect::<Vec<_>>()[1..] {
        _ if state.is_captive_portal => Response::create_html_page(),
        ["files", commit, name] => {
            let content = state.commits[commit][name].clone();
            serve_content(request, content, state.faults.pop_front())
        }
        _ if !is_authorized => Response::new(401, ""),
        ["timm", "renamed", ..] => Response::new(
            307,
            format!("Location: {}\r\n", path.replace("renamed", "mock")),
        ),
        ["timm", "mock", "resolve", revision, name] => resolve_file(state, revision, name, port),
        _ => Response::new(404, "X-Error-Code: RepoNotFound\r\n"),
    }
}

fn resolve_file(state: &HubState, revision: &str, name: &str, port: u16) -> Response {
    let commit = *state.references.get(revision).unwrap_or(&revision);
    let Some(files) = state.commits.get(commit) else {
        return Response::new(404, "X-Error-Code: RevisionNotFound\r\n");
    };
    let headers = format!("X-Repo-Commit: {commit}\r\n");
    let Some(content) = files.get(name) else {
        return Response::new(404, headers + "X-Error-Code: EntryNotFound\r\n");
    };
    let size = content.len();
    if name.ends_with(".json") {
        let hasher = Sha1::new_with_prefix(format!("blob {size}\0")).chain_update(content);
        let etag = format_hash(&hasher.finalize());
        return Response {
            body: content.clone(),
            ..Response::new(200, format!("{headers}ETag: W/\"{etag}\"\r\n"))
        };
    }
    let etag = format_hash(&Sha256::digest(content));
    Response::new(
        302,
        format!(
            "{headers}X-Linked-ETag: \"{etag}\"\r\nX-Linked-Size: {size}\r\n\
             Location: http://localhost:{port}/files/{commit}/{name}\r\n"
        ),
    )
}

fn serve_content(request: &Request, mut body: Vec<u8>, fault: Option<Fault>) -> Response {
    let mut range = request.headers.get("range");
    match fault {
        Some(Fault::Status(status)) => return Response::new(status, "Retry-After: 0\r\n"),
        Some(Fault::HtmlPage) => return Response::create_html_page(),
        Some(Fault::FlipBit) => *body.last_mut().unwrap() ^= 1,
        Some(Fault::IgnoreRange) => range = None,
        _ => {}
    }
    let mut response = Response::new(200, "");
    if let Some(range) = range {
        let start: usize = range["bytes=".len()..range.len() - 1].parse().unwrap();
        let size = body.len();
        let headers = format!("Content-Range: bytes {start}-{}/{size}\r\n", size - 1);
        response = Response::new(206, headers);
        body.drain(..start);
    }
    Response {
        body,
        fault,
        ..response
    }
}
