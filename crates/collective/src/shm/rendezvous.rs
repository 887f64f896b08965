//! Connects the ranks of a node, and detects when one exits.
//!
//! Rank 0 listens on an abstract Unix socket, which leaves no file behind, and passes the shared
//! memory's descriptor to each rank. Such a socket has no permissions, so both sides check the
//! peer's user id. The connections stay open, and the kernel closes them when a process exits for
//! any reason.

use std::fs::File;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use sha2::{Digest, Sha256};

use super::region::Region;
use crate::PeerError;
use crate::watchdog::{POLL_INTERVAL, SuspendAwareTimeout};

const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// A rank sends its rank and world size immediately after it connects.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection to another rank. Dropping it signals the exit of this rank.
pub(super) struct PeerConnection {
    rank: usize,
    stream: Arc<UnixStream>,
    /// Whether this side closed the connection.
    is_closed_locally: Arc<AtomicBool>,
}

impl PeerConnection {
    fn new(rank: usize, stream: UnixStream) -> Self {
        Self {
            rank,
            stream: Arc::new(stream),
            is_closed_locally: Arc::default(),
        }
    }
}

impl Drop for PeerConnection {
    fn drop(&mut self) {
        self.is_closed_locally.store(true, Ordering::SeqCst);
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// Waits until all ranks have the region. Starts threads that record in it which ranks exit.
pub(super) fn join_group(
    name: &str,
    rank: usize,
    world_size: usize,
    timeout: Duration,
) -> Result<(Arc<Region>, Vec<PeerConnection>)> {
    let user_id = rustix::process::geteuid().as_raw();
    let address = SocketAddr::from_abstract_name(
        [
            format!("baton-{user_id}-").as_bytes(),
            &Sha256::digest(name),
        ]
        .concat(),
    )?;
    let (file, connections) = if rank == 0 {
        accept_ranks(&address, world_size, timeout)?
    } else {
        connect_to_rank_0(&address, rank, world_size, timeout)?
    };
    let region = Arc::new(Region::map(&file, world_size)?);
    let exit_count = Arc::new(AtomicU32::new(0));
    for connection in &connections {
        let (peer, stream) = (connection.rank, Arc::clone(&connection.stream));
        let (region, exit_count) = (Arc::clone(&region), Arc::clone(&exit_count));
        let is_closed_locally = Arc::clone(&connection.is_closed_locally);
        stream.set_read_timeout(None)?;
        let monitor_peer = move || {
            // Nothing more is ever sent, so this returns when either side closes the connection.
            let _ = (&*stream).read_exact(&mut [0]);
            if !is_closed_locally.load(Ordering::SeqCst) {
                // Rank 0 records the other ranks' exits in order, and they all preceded rank 0's
                // exit.
                let exit_order = exit_count.fetch_add(1, Ordering::Relaxed) + 1;
                let exit_order = if peer == 0 { u32::MAX } else { exit_order };
                region.statuses()[peer]
                    .exit_order
                    .store(exit_order, Ordering::SeqCst);
            }
        };
        thread::Builder::new()
            .name(format!("rank-{peer}"))
            .spawn(monitor_peer)
            .context("cannot start the thread that monitors a peer")?;
    }
    Ok((region, connections))
}

fn is_same_user(stream: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(stream)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

fn accept_ranks(
    address: &SocketAddr,
    world_size: usize,
    timeout: Duration,
) -> Result<(File, Vec<PeerConnection>)> {
    let listener = match UnixListener::bind_addr(address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            bail!("another process is already rank 0 of this group")
        }
        other => other.context("cannot listen for the other ranks")?,
    };
    listener.set_nonblocking(true)?;
    let mut connections: Vec<PeerConnection> = Vec::new();
    let mut timer = SuspendAwareTimeout::new(timeout);
    while let Some(missing_rank) =
        (1..world_size).find(|&rank| connections.iter().all(|connection| connection.rank != rank))
    {
        if timer.has_expired() {
            return Err(create_join_timeout_error(missing_rank, timeout));
        }
        let mut stream = match listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                thread::sleep(RETRY_INTERVAL);
                continue;
            }
            Err(error) => return Err(error).context("cannot accept another rank"),
        };
        let mut hello = [0_usize; 2];
        stream.set_read_timeout(Some(HELLO_TIMEOUT))?;
        if !is_same_user(&stream)
            || stream
                .read_exact(bytemuck::bytes_of_mut(&mut hello))
                .is_err()
        {
            continue;
        }
        let [rank, peer_world_size] = hello;
        ensure!(
            peer_world_size == world_size,
            "rank {rank} has world size {peer_world_size}, but rank 0 has {world_size}"
        );
        ensure!(
            (1..world_size).contains(&rank)
                && connections.iter().all(|connection| connection.rank != rank),
            "two processes are rank {rank} of this group"
        );
        connections.push(PeerConnection::new(rank, stream));
    }
    let file = Region::create(world_size).context("cannot create the shared memory")?;
    for PeerConnection { rank, stream, .. } in &connections {
        let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut control_buffer);
        let files = [file.as_fd()];
        control.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(
            stream,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::NOSIGNAL,
        )
        .map_err(|_| PeerError::Exited { rank: *rank })?;
    }
    Ok((file, connections))
}

fn connect_to_rank_0(
    address: &SocketAddr,
    rank: usize,
    world_size: usize,
    timeout: Duration,
) -> Result<(File, Vec<PeerConnection>)> {
    let mut timer = SuspendAwareTimeout::new(timeout);
    let mut stream = loop {
        match UnixStream::connect_addr(address) {
            Ok(stream) => break stream,
            Err(_) if timer.has_expired() => return Err(create_join_timeout_error(0, timeout)),
            Err(_) => thread::sleep(RETRY_INTERVAL),
        }
    };
    ensure!(
        is_same_user(&stream),
        "the rendezvous socket belongs to another user's process"
    );
    let exit_error = PeerError::Exited { rank: 0 };
    stream
        .write_all(bytemuck::bytes_of(&[rank, world_size]))
        .map_err(|_| exit_error)?;
    stream.set_read_timeout(Some(POLL_INTERVAL))?;
    // Only rank 0 can identify the missing rank, so its timeout must expire first.
    let mut timer = SuspendAwareTimeout::new(timeout.saturating_add(Duration::from_secs(1)));
    let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
    while let Err(error) = rustix::net::recvmsg(
        &stream,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    ) {
        if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) {
            return Err(exit_error.into());
        } else if timer.has_expired() {
            return Err(create_join_timeout_error(0, timeout));
        }
    }
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((
        file.ok_or(exit_error)?.into(),
        vec![PeerConnection::new(0, stream)],
    ))
}

fn create_join_timeout_error(rank: usize, timeout: Duration) -> anyhow::Error {
    anyhow::Error::new(PeerError::Stalled { rank, timeout })
        .context("not all ranks joined the group")
}
