//! Collectives for CPU ranks on several nodes, over the system's MPI library.
//!
//! MPI only transfers the bytes. `MPI_Allreduce` chooses its order of addition by length and
//! topology, so the sums are computed here, with the same bits as over shared memory.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use mpi::Threading;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source};

use crate::wire::{self, Bf16, Wire};
use crate::{Collective, get_chunk_range};

/// The sleep between a duplicate's tests of a request. A 4 MB socket buffer outlasts it at 100 Gb/s.
const POLL_INTERVAL: Duration = Duration::from_micros(250);
/// The maximum size of a rank's data in one MPI call, whose counts have only 32 bits.
const CHUNK_BYTES: usize = 4 << 20;
/// The size of a duplicate's messages, below Open MPI's eager limit for TCP. A larger message waits
/// for a handshake, which queues behind the data of the other direction and halves the bandwidth.
const PIECE_BYTES: usize = 60 << 10;
/// Up to this total size over all ranks, each rank sums the entire buffer, which saves one call.
const DIRECT_BYTES: usize = 64 << 10;

/// The group that `mpirun` or `srun` started.
///
/// MPI has no timeouts, so wrap it in a [`WatchdogGroup`](crate::WatchdogGroup). If a rank exits
/// without [`finish`](Collective::finish), MPI terminates all other ranks.
pub struct Mpi {
    rank: usize,
    world_size: usize,
    session: Mutex<Option<Session>>,
}

struct Session {
    /// `None` in a duplicate. Dropping it waits for all ranks, which a failed rank must not do.
    universe: Option<ManuallyDrop<Universe>>,
    channel: Channel,
    /// The send and the receive buffer, aligned for any [`Wire`] type.
    buffers: [Vec<u32>; 2],
}

/// An MPI communicator, and how its calls wait.
struct Channel {
    /// `MPI_Finalize` frees it.
    communicator: ManuallyDrop<SimpleCommunicator>,
    /// A blocking call spins, which would take a core from the computation beside a duplicate.
    sleeps_while_waiting: bool,
}

// SAFETY: with MPI_THREAD_MULTIPLE, which `Mpi::join` checks, any thread may use a communicator.
#[allow(unsafe_code, reason = "an MPI handle may be a pointer")]
unsafe impl Send for Channel {}

impl Channel {
    fn all_gather(&self, sent: &[u8], received: &mut [u8]) {
        match self.sleeps_while_waiting {
            true => self.exchange_pieces(|_| sent, received),
            false => self.communicator.all_gather_into(sent, received),
        }
    }

    fn all_to_all(&self, sent: &[u8], received: &mut [u8]) {
        let length = sent.len() / self.communicator.size() as usize;
        match self.sleeps_while_waiting {
            true => self.exchange_pieces(|rank| &sent[rank * length..][..length], received),
            false => self.communicator.all_to_all_into(sent, received),
        }
    }

    /// Sends `get_sent(rank)` to each rank, and receives one equal part of `received` from each.
    fn exchange_pieces<'a>(&self, get_sent: impl Fn(usize) -> &'a [u8], received: &mut [u8]) {
        let length = received.len() / self.communicator.size() as usize;
        mpi::request::scope(|scope| {
            let mut requests = Vec::new();
            for (rank, part) in received.chunks_mut(length.max(1)).enumerate() {
                if rank == self.communicator.rank() as usize {
                    part.copy_from_slice(get_sent(rank));
                    continue;
                }
                let peer = self.communicator.process_at_rank(rank as i32);
                for piece in part.chunks_mut(PIECE_BYTES) {
                    requests.push(peer.immediate_receive_into(scope, piece));
                }
                for piece in get_sent(rank).chunks(PIECE_BYTES) {
                    requests.push(peer.immediate_send(scope, piece));
                }
            }
            for mut request in requests {
                while let Err(pending) = request.test() {
                    request = pending;
                    std::thread::sleep(POLL_INTERVAL);
                }
            }
        });
    }
}

impl Mpi {
    /// Initializes MPI, which a process can do only once, and waits for the other ranks.
    pub fn join() -> Result<Self> {
        let (universe, threading) = mpi::initialize_with_threading(Threading::Multiple)
            .context("MPI was already initialized in this process")?;
        let universe = ManuallyDrop::new(universe);
        ensure!(
            threading == Threading::Multiple,
            "this MPI library does not support MPI_THREAD_MULTIPLE"
        );
        Ok(Self::from_communicator(universe.world(), Some(universe)))
    }

    fn from_communicator(
        communicator: SimpleCommunicator,
        universe: Option<ManuallyDrop<Universe>>,
    ) -> Self {
        let (rank, world_size) = (communicator.rank() as usize, communicator.size() as usize);
        let session = Session {
            channel: Channel {
                communicator: ManuallyDrop::new(communicator),
                sleeps_while_waiting: universe.is_none(),
            },
            universe,
            // Padding a chunk to equal shards adds less than one value per rank.
            buffers: [(); 2].map(|()| vec![0; CHUNK_BYTES / size_of::<u32>() + world_size]),
        };
        Self {
            rank,
            world_size,
            session: Mutex::new(Some(session)),
        }
    }

    fn with_session<T>(&self, call: impl FnOnce(&Channel, &mut [Vec<u32>; 2]) -> T) -> Result<T> {
        let mut session =
            (self.session.lock()).map_err(|_| anyhow!("an earlier collective panicked"))?;
        let session = session.as_mut().context("the group has finished")?;
        Ok(call(&session.channel, &mut session.buffers))
    }

    /// Replaces this rank's chunk of `values` by its sum.
    fn reduce_chunks<W: Wire>(&self, values: &mut [f32]) -> Result<()> {
        let (caller_rank, world_size) = (self.rank, self.world_size);
        let chunk_length = values.len() / world_size;
        let max_length = CHUNK_BYTES / size_of::<W>() / world_size;
        self.with_session(|channel, [sent, received]| {
            let (sent, received): (&mut [W], &mut [W]) =
                (cast_slice_mut(sent), cast_slice_mut(received));
            for start in (0..chunk_length).step_by(max_length) {
                let length = max_length.min(chunk_length - start);
                for rank in (0..world_size).filter(|&rank| rank != caller_rank) {
                    let part = &values[rank * chunk_length + start..][..length];
                    wire::encode(part, &mut sent[rank * length..]);
                }
                channel.all_to_all(
                    cast_slice::<W, u8>(&sent[..length * world_size]),
                    cast_slice_mut::<W, u8>(&mut received[..length * world_size]),
                );
                let sum = &mut values[caller_rank * chunk_length + start..][..length];
                wire::sum_in_order(sum, caller_rank, world_size, |rank| {
                    &received[rank * length..]
                });
            }
        })
    }

    fn reduce<W: Wire>(&self, values: &mut [f32]) -> Result<()> {
        let (caller_rank, world_size) = (self.rank, self.world_size);
        if world_size == 1 || values.is_empty() {
            return Ok(());
        }
        self.with_session(|channel, [sent, received]| {
            let (sent, received): (&mut [W], &mut [W]) =
                (cast_slice_mut(sent), cast_slice_mut(received));
            let gather = |part: &[W], parts: &mut [W]| {
                let parts = cast_slice_mut::<W, u8>(&mut parts[..part.len() * world_size]);
                channel.all_gather(cast_slice::<W, u8>(part), parts);
            };
            for chunk in values.chunks_mut(CHUNK_BYTES / size_of::<W>()) {
                let length = chunk.len();
                wire::encode(chunk, sent);
                if length * size_of::<W>() <= DIRECT_BYTES / world_size {
                    gather(&sent[..length], received);
                    wire::sum_in_order(chunk, caller_rank, world_size, |rank| {
                        &received[rank * length..]
                    });
                    continue;
                }
                let shard_length = length.div_ceil(world_size);
                channel.all_to_all(
                    cast_slice::<W, u8>(&sent[..shard_length * world_size]),
                    cast_slice_mut::<W, u8>(&mut received[..shard_length * world_size]),
                );
                let sum = &mut chunk[(caller_rank * shard_length).min(length)
                    ..((caller_rank + 1) * shard_length).min(length)];
                wire::sum_in_order(sum, caller_rank, world_size, |rank| {
                    &received[rank * shard_length..]
                });
                wire::encode(sum, sent);
                gather(&sent[..shard_length], received);
                wire::decode(received, chunk);
            }
        })
    }
}

impl Collective for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn duplicate(&self) -> Result<Arc<dyn Collective>> {
        let communicator = self.with_session(|channel, _| channel.communicator.duplicate())?;
        Ok(Arc::new(Self::from_communicator(communicator, None)))
    }

    fn reduce_scatter<'a>(&self, values: &'a mut [f32], as_bf16: bool) -> Result<&'a [f32]> {
        let chunk = get_chunk_range(values.len(), self.rank, self.world_size);
        match as_bf16 {
            _ if self.world_size == 1 => {}
            true => self.reduce_chunks::<Bf16>(values)?,
            false => self.reduce_chunks::<f32>(values)?,
        }
        Ok(&values[chunk])
    }

    fn all_reduce(&self, values: &mut [f32]) -> Result<()> {
        self.reduce::<f32>(values)
    }

    fn all_reduce_bf16(&self, values: &mut [f32]) -> Result<()> {
        self.reduce::<Bf16>(values)
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.with_session(|channel, [_, received]| {
            let mut gathered = vec![0; bytes.len() * self.world_size];
            let chunk_length = CHUNK_BYTES.div_ceil(self.world_size);
            for (index, chunk) in bytes.chunks(chunk_length).enumerate() {
                let chunks =
                    &mut cast_slice_mut::<u32, u8>(received)[..chunk.len() * self.world_size];
                channel.all_gather(chunk, chunks);
                for (rank, chunk) in chunks.chunks(chunk.len()).enumerate() {
                    let start = rank * bytes.len() + index * chunk_length;
                    gathered[start..][..chunk.len()].copy_from_slice(chunk);
                }
            }
            gathered
        })
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        self.with_session(|channel, _| {
            for chunk in bytes.chunks_mut(CHUNK_BYTES) {
                channel
                    .communicator
                    .process_at_rank(0)
                    .broadcast_into(chunk);
            }
        })
    }

    fn finish(&self) -> Result<()> {
        self.with_session(|channel, _| channel.communicator.barrier())?;
        let session = self.session.lock().ok().and_then(|mut slot| slot.take());
        if let Some(universe) = session.and_then(|session| session.universe) {
            drop(ManuallyDrop::into_inner(universe));
        }
        Ok(())
    }
}
