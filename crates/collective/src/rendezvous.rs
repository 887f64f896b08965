//! Broadcasts a few bytes, such as NCCL's unique id, from rank 0 to the other ranks over TCP.
//!
//! Both sides prove that they know a secret that only the run's owner can read:
//!
//! 1. Rank 0 sends a fresh challenge.
//! 2. The client sends its own challenge, its rank, and an HMAC-SHA256 of all three.
//! 3. Rank 0 sends the bytes, and an HMAC of them and of those three.
//! 4. The client confirms with one byte.
//!
//! The bytes are authenticated but not encrypted, like the traffic of the transport that they
//! initialize.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// The length of the secret, of a challenge and of an HMAC tag.
const TOKEN_BYTES: usize = 32;
/// The timeout of one connection's handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Further connections wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 256;
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// A client that has not connected by then logs why, and keeps retrying.
const WARNING_DELAY: Duration = Duration::from_secs(30);

/// The address and the credentials of one launch. All ranks must use the same values.
#[derive(Debug, Clone, Copy)]
pub struct Rendezvous<'a> {
    /// Rank 0's host. For an IP address, rank 0 listens only on that address; for a name, on all
    /// interfaces.
    pub host: &'a str,
    /// The port that rank 0 listens on until all ranks have connected.
    pub port: u16,
    /// The secret's file, on a file system that all ranks share. The first rank creates it.
    pub secret_file: &'a Path,
    /// Distinguishes this launch from others with the same secret, such as a job id and restart
    /// count.
    pub launch_id: &'a str,
    /// The number of ranks.
    pub world_size: usize,
    /// The timeout for all ranks to connect.
    pub timeout: Duration,
}

impl Rendezvous<'_> {
    /// Replaces `bytes` by those of rank 0, which returns once every rank has them.
    pub fn broadcast(&self, rank: usize, bytes: &mut [u8]) -> Result<()> {
        ensure!(
            rank < self.world_size,
            "rank {rank} is out of range for world size {}",
            self.world_size
        );
        let secret = read_or_create_secret(self.secret_file).with_context(|| {
            format!("cannot use the secret file {}", self.secret_file.display())
        })?;
        let scope = format!("{} {} {:?}", self.world_size, bytes.len(), self.launch_id);
        let key = Hmac::new_from_slice(&secret).map_err(|error| anyhow!("{error}"))?;
        let key = Key(Mac::chain_update(key, scope));
        if rank == 0 {
            self.serve_clients(key, bytes)
        } else {
            self.fetch_from_server(&key, rank, bytes)
        }
    }

    fn serve_clients(&self, key: Key, bytes: &[u8]) -> Result<()> {
        let Self { host, port, .. } = *self;
        // A node often resolves its own name to loopback, which other nodes cannot reach.
        let all_interfaces = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let addresses =
            (host.parse::<IpAddr>()).map_or(all_interfaces.to_vec(), |address| vec![address]);
        let addresses: Vec<_> = addresses.into_iter().map(|ip| (ip, port).into()).collect();
        let listener = TcpListener::bind(&addresses[..])
            .with_context(|| format!("cannot listen on port {port} of {host}"))?;
        listener.set_nonblocking(true)?;

        let shared = Arc::new((key, bytes.to_vec()));
        let (sender, receiver) = mpsc::channel();
        let mut missing_ranks: BTreeSet<_> = (1..self.world_size as u64).collect();
        let start = Instant::now();
        while let Some(rank) = missing_ranks.first() {
            if start.elapsed() > self.timeout {
                let (count, seconds) = (missing_ranks.len(), self.timeout.as_secs_f64());
                bail!(
                    "rank {rank} did not connect to {host}:{port} within {seconds} s ({count} ranks missing)"
                );
            }
            let has_capacity = Arc::strong_count(&shared) <= MAX_CONNECTIONS;
            if has_capacity && let Ok((stream, _)) = listener.accept() {
                let (shared, sender) = (Arc::clone(&shared), sender.clone());
                // One thread per connection, so that an idle client blocks no other. A rank retries
                // after any failure.
                let _ = thread::Builder::new().spawn(move || {
                    if let Ok(rank) = run_server_handshake(stream, &shared.0, &shared.1) {
                        let _ = sender.send(rank);
                    }
                });
            } else if let Ok(rank) = receiver.recv_timeout(RETRY_INTERVAL) {
                missing_ranks.remove(&rank);
            }
        }
        Ok(())
    }

    fn fetch_from_server(&self, key: &Key, rank: usize, bytes: &mut [u8]) -> Result<()> {
        let Self { host, port, .. } = *self;
        let mut try_handshake = || {
            let mut result = Err(anyhow!("the host name resolves to no address"));
            for address in (host, port).to_socket_addrs()? {
                let stream =
                    TcpStream::connect_timeout(&address, HANDSHAKE_TIMEOUT.min(self.timeout));
                result = (stream.map_err(Into::into))
                    .and_then(|stream| run_client_handshake(stream, key, rank, bytes));
                if result.is_ok() {
                    break;
                }
            }
            result
        };
        let (start, mut backoff) = (Instant::now(), RETRY_INTERVAL);
        let mut warning_delay = Some(WARNING_DELAY);
        while let Err(error) = try_handshake() {
            if warning_delay
                .take_if(|delay| start.elapsed() > *delay)
                .is_some()
            {
                log::warn!(
                    "rank {rank} is still waiting for rank 0 at {host}:{port} (MASTER_ADDR, MASTER_PORT): {error:#}"
                );
            }
            if start.elapsed() > self.timeout {
                let seconds = self.timeout.as_secs_f64();
                bail!(
                    "rank {rank} could not complete the handshake with rank 0 at {host}:{port} within {seconds} s: {error:#}"
                );
            }
            thread::sleep(backoff);
            backoff = (2 * backoff).min(Duration::from_secs(1));
        }
        Ok(())
    }
}

/// The secret, bound to one launch.
struct Key(Hmac<Sha256>);

impl Key {
    /// Including `role` prevents a reflection of one side's tag as the other side's tag.
    fn compute_tag(&self, role: &str, parts: &[&[u8]]) -> Hmac<Sha256> {
        let start = self.0.clone().chain_update(role);
        parts.iter().fold(start, Mac::chain_update)
    }
}

/// The server side of one handshake. Returns the rank that received `bytes`.
fn run_server_handshake(mut stream: TcpStream, key: &Key, bytes: &[u8]) -> Result<u64> {
    stream.set_nonblocking(false)?;
    stream.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
    let start = Instant::now();
    let server_challenge = generate_token()?;
    stream.write_all(&server_challenge)?;
    let response = read_with_timeout(&mut stream, TOKEN_BYTES + 8 + TOKEN_BYTES, start)?;
    let (hello, tag) = response.split_at(TOKEN_BYTES + 8);
    ensure!(
        key.compute_tag("guest", &[&server_challenge, hello])
            .verify_slice(tag)
            .is_ok()
    );
    let tag = key
        .compute_tag("host", &[&server_challenge, hello, bytes])
        .finalize();
    stream.write_all(&[bytes, &tag.into_bytes()].concat())?;
    read_with_timeout(&mut stream, 1, start)?;
    Ok(u64::from_le_bytes(hello[TOKEN_BYTES..].try_into()?))
}

/// The client side of one handshake.
fn run_client_handshake(
    mut stream: TcpStream,
    key: &Key,
    rank: usize,
    bytes: &mut [u8],
) -> Result<()> {
    stream.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
    let start = Instant::now();
    let server_challenge = read_with_timeout(&mut stream, TOKEN_BYTES, start)?;
    let hello = [&generate_token()?[..], &(rank as u64).to_le_bytes()].concat();
    let tag = key
        .compute_tag("guest", &[&server_challenge, &hello])
        .finalize();
    stream.write_all(&[&hello[..], &tag.into_bytes()].concat())?;
    let response = read_with_timeout(&mut stream, bytes.len() + TOKEN_BYTES, start)
        .context("the server has a different secret, or belongs to a different launch")?;
    let (payload, tag) = response.split_at(bytes.len());
    let expected = key.compute_tag("host", &[&server_challenge, &hello, payload]);
    ensure!(
        expected.verify_slice(tag).is_ok(),
        "authentication failed: the server is not this run's rank 0"
    );
    bytes.copy_from_slice(payload);
    Ok(stream.write_all(&[0])?)
}

/// Reads `length` bytes, and fails once [`HANDSHAKE_TIMEOUT`] has elapsed since `start`.
fn read_with_timeout(stream: &mut TcpStream, length: usize, start: Instant) -> Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; length], 0);
    while filled < length {
        let remaining = HANDSHAKE_TIMEOUT.checked_sub(start.elapsed());
        stream.set_read_timeout(Some(remaining.context("the handshake timed out")?))?;
        match stream.read(&mut bytes[filled..]) {
            Ok(0) => bail!("the connection was closed"),
            Ok(count) => filled += count,
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(bytes)
}

fn generate_token() -> Result<[u8; TOKEN_BYTES]> {
    let mut bytes = [0; TOKEN_BYTES];
    getrandom::fill(&mut bytes)
        .map_err(|error| anyhow!("cannot generate random bytes: {error}"))?;
    Ok(bytes)
}

/// Every rank tries to create the file with a new secret, and the first succeeds. Unlike an
/// existence check, that is decided by the file server, so NFS's attribute cache cannot affect it.
fn read_or_create_secret(path: &Path) -> Result<[u8; TOKEN_BYTES]> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().context("the path has no parent directory")?;
    fs::create_dir_all(directory)?;
    // A temporary file is created with mode 600.
    let mut candidate = tempfile::NamedTempFile::new_in(directory)?;
    candidate.write_all(&generate_token()?)?;
    candidate.as_file().sync_all()?;
    let owner = candidate.as_file().metadata()?.uid();
    if let Err(failure) = candidate.persist_noclobber(&path)
        && failure.error.kind() != ErrorKind::AlreadyExists
    {
        return Err(failure.error.into());
    }
    let mut file = File::open(&path)?;
    let actual_metadata = file.metadata()?;
    ensure!(
        actual_metadata.uid() == owner
            && actual_metadata.mode() & 0o077 == 0
            && actual_metadata.len() == TOKEN_BYTES as u64,
        "the file must have {TOKEN_BYTES} bytes, be owned by the current user and have mode 600; delete it to create a new one"
    );
    let mut secret = [0; TOKEN_BYTES];
    file.read_exact(&mut secret)?;
    Ok(secret)
}
