//! Conformance checks for implementations of [`Collective`]. All ranks must call the same function.

use anyhow::{Context, Result, ensure};

use crate::Collective;
use crate::wire::{Bf16, Wire};

/// Zero, fewer values than ranks, and primes on both sides of each implementation's chunk sizes.
const LENGTHS: [usize; 9] = [0, 1, 3, 257, 4099, 16_411, 65_537, 300_007, 2_200_013];

/// Checks the contract of [`Collective`]. The error reports the first call that breaks it.
pub fn check_contract(group: &dyn Collective) -> Result<()> {
    ensure!(
        group.rank() < group.world_size(),
        "rank {} is out of range for world size {}",
        group.rank(),
        group.world_size()
    );
    for length in LENGTHS {
        check_gather_and_broadcast(group, length)
            .with_context(|| format!("all_gather and broadcast of {length} bytes"))?;
        check_all_reduce::<f32>(group, length, f32::EPSILON, |values| {
            group.all_reduce(values)
        })
        .with_context(|| format!("all_reduce of {length} values"))?;
        check_all_reduce::<Bf16>(group, length, 1.0 / 128.0, |values| {
            group.all_reduce_bf16(values)
        })
        .with_context(|| format!("all_reduce_bf16 of {length} values"))?;
    }
    check_non_finite_values(group)?;
    check_concurrent_duplicate(group)?;
    check_consecutive_calls(group)
}

/// Checks the stronger guarantee of shared memory and MPI: sums are computed in f32 in rank order,
/// so their bits depend on neither the transport nor the buffer length.
pub fn check_rank_order(group: &dyn Collective) -> Result<()> {
    for length in LENGTHS {
        check_sum_order::<f32>(group, length, |values| group.all_reduce(values))?;
        check_sum_order::<Bf16>(group, length, |values| group.all_reduce_bf16(values))?;
        check_reduce_scatter(group, length / group.world_size())?;
    }
    Ok(())
}

/// A reduce-scatter must have the bits of an all-reduce.
fn check_reduce_scatter(group: &dyn Collective, chunk_length: usize) -> Result<()> {
    for as_bf16 in [false, true] {
        let mut values = generate_input(group.rank(), chunk_length * group.world_size());
        let mut sums = values.clone();
        match as_bf16 {
            true => group.all_reduce_bf16(&mut sums)?,
            false => group.all_reduce(&mut sums)?,
        }
        let expected = &sums[group.rank() * chunk_length..][..chunk_length];
        ensure!(
            group.reduce_scatter(&mut values, as_bf16)? == expected,
            "reduce_scatter of {chunk_length} values per rank differs from all_reduce (as_bf16: {as_bf16})"
        );
    }
    Ok(())
}

/// A duplicate's calls on another thread must not mix with the group's calls.
fn check_concurrent_duplicate(group: &dyn Collective) -> Result<()> {
    let (duplicate, rank, world_size) = (group.duplicate()?, group.rank(), group.world_size());
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            for call in 0..20 {
                let mut values: Vec<_> = (call..call + world_size)
                    .map(|value| value as f32)
                    .collect();
                let sum = duplicate.reduce_scatter(&mut values, false)?;
                let expected = ((call + rank) * world_size) as f32;
                ensure!(
                    sum == [expected],
                    "call {call} returned {sum:?}, expected {expected}"
                );
            }
            check_gather_and_broadcast(&*duplicate, 65_537)
        });
        (1..20).try_for_each(|length| check_gather_and_broadcast(group, length))?;
        thread.join().expect("the checks return errors")
    })
}

/// Deterministic, so that any rank can compute another's input. Magnitudes vary, so that the sum
/// depends on the order of addition.
fn generate_value(rank: usize, index: usize) -> f32 {
    let hash = ((rank as u64) << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = (hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (hash >> 32) as i32 as f32 / (1_u64 << (24 + (hash >> 20) % 16)) as f32
}

fn generate_input(rank: usize, length: usize) -> Vec<f32> {
    (0..length)
        .map(|index| generate_value(rank, index))
        .collect()
}

fn check_gather_and_broadcast(group: &dyn Collective, length: usize) -> Result<()> {
    let generate_bytes =
        |rank| (0..length).map(move |index| generate_value(rank, index).to_bits() as u8);
    let mut local_bytes: Vec<u8> = generate_bytes(group.rank()).collect();
    let (gathered, expected) = (
        group.all_gather(&local_bytes)?,
        (0..group.world_size()).flat_map(generate_bytes),
    );
    ensure!(
        gathered.into_iter().eq(expected),
        "all_gather did not return the ranks' buffers in rank order"
    );
    group.broadcast(&mut local_bytes)?;
    ensure!(
        local_bytes.into_iter().eq(generate_bytes(0)),
        "broadcast did not return rank 0's buffer"
    );
    Ok(())
}

fn check_all_reduce<W: Wire>(
    group: &dyn Collective,
    length: usize,
    epsilon: f32,
    reduce: impl Fn(&mut [f32]) -> Result<()>,
) -> Result<()> {
    let world_size = group.world_size();
    let mut sums = generate_input(group.rank(), length);
    let mut repeated_sums = sums.clone();
    reduce(&mut sums)?;
    reduce(&mut repeated_sums)?;
    let bytes: &[u8] = bytemuck::cast_slice(&sums);
    let is_deterministic = bytes == bytemuck::cast_slice::<f32, u8>(&repeated_sums);
    ensure!(
        is_deterministic,
        "two calls with the same input returned different bits"
    );
    let mut rank_0_bytes = bytes.to_vec();
    group.broadcast(&mut rank_0_bytes)?;
    ensure!(bytes == rank_0_bytes, "the result differs from rank 0's");
    for (index, &sum) in sums.iter().enumerate() {
        let parts = (0..world_size).map(|rank| f64::from(generate_value(rank, index)));
        let (exact, scale) = parts.fold((0.0, 0.0), |(sum, scale), x| (sum + x, scale + x.abs()));
        let is_close =
            (f64::from(sum) - exact).abs() <= scale * f64::from(epsilon) * world_size as f64;
        ensure!(is_close, "value {index} is {sum}, expected {exact}");
        let is_rounded = world_size == 1 || W::encode(sum).decode() == sum;
        ensure!(
            is_rounded,
            "value {index}, {sum}, is not rounded to the wire type"
        );
    }
    Ok(())
}

fn check_sum_order<W: Wire>(
    group: &dyn Collective,
    length: usize,
    reduce: impl Fn(&mut [f32]) -> Result<()>,
) -> Result<()> {
    let world_size = group.world_size();
    let round_to_wire = |value| {
        if world_size > 1 {
            W::encode(value).decode()
        } else {
            value
        }
    };
    let mut sums = generate_input(group.rank(), length);
    reduce(&mut sums)?;
    for (index, &sum) in sums.iter().enumerate() {
        let expected = round_to_wire(
            (0..world_size)
                .map(|rank| round_to_wire(generate_value(rank, index)))
                .sum(),
        );
        ensure!(
            sum.to_bits() == expected.to_bits(),
            "value {index} of {length} is {sum}, expected {expected}, the sum in rank order"
        );
    }
    Ok(())
}

/// Every rank must see that one rank's gradient overflowed, or they would disagree on skipping the
/// step.
fn check_non_finite_values(group: &dyn Collective) -> Result<()> {
    let mut fp32_values = [1.0; 2];
    if group.rank() + 1 == group.world_size() {
        fp32_values = [f32::NAN, f32::NEG_INFINITY];
    }
    let mut bf16_values = fp32_values;
    group.all_reduce(&mut fp32_values)?;
    group.all_reduce_bf16(&mut bf16_values)?;
    for [nan, infinite] in [fp32_values, bf16_values] {
        let is_preserved = nan.is_nan() && infinite == f32::NEG_INFINITY;
        ensure!(
            is_preserved,
            "NaN and -inf were reduced to {nan} and {infinite}"
        );
    }
    Ok(())
}

/// A faster rank must not overwrite data that a slower rank has not read yet.
fn check_consecutive_calls(group: &dyn Collective) -> Result<()> {
    let (rank, world_size) = (group.rank(), group.world_size());
    for call in 0..1000 {
        if call % (rank + 2) == 0 {
            std::thread::yield_now();
        }
        let mut values = vec![(call + rank % 2) as f32; 1 + call % 300];
        group.all_reduce(&mut values)?;
        let expected = (call * world_size + world_size / 2) as f32;
        let mut byte = [(call + rank) as u8];
        group.broadcast(&mut byte)?;
        ensure!(
            values.iter().all(|&sum| sum == expected) && byte == [call as u8],
            "consecutive call {call} received another call's data"
        );
    }
    Ok(())
}
