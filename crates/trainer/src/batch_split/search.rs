//! Finds the largest micro-batch that fits. Each function returns an index into `sizes`, which ascend,
//! and 0 if none fits.

use anyhow::Result;

/// The maximum ratio of a size to the last one measured, which limits the error of a prediction.
const MAX_GROWTH_FACTOR: usize = 4;

/// For device memory, where a failed attempt is harmless.
pub fn search_by_attempts(
    sizes: &[usize],
    mut fits: impl FnMut(usize) -> Result<bool>,
) -> Result<usize> {
    for (index, &size) in sizes.iter().enumerate().skip(1).rev() {
        if fits(size)? {
            return Ok(index);
        }
    }
    Ok(0)
}

/// For host memory, where exceeding the limit ends the process. A size is measured only if it is
/// predicted to fit in `budget_bytes`, in proportion to a smaller one. That is an upper bound, since part
/// of the memory does not grow.
pub fn search_by_measurements(
    sizes: &[usize],
    budget_bytes: u64,
    mut measure_bytes: impl FnMut(usize) -> Result<u64>,
) -> Result<usize> {
    let (mut index, mut fitting_index) = (0, 0);
    loop {
        let (size, bytes) = (sizes[index], measure_bytes(sizes[index])?);
        if bytes > budget_bytes {
            return Ok(fitting_index);
        }
        fitting_index = index;
        let is_safe = |&next: &usize| {
            (next == index + 1 || sizes[next] <= MAX_GROWTH_FACTOR * size)
                && bytes * sizes[next] as u64 <= budget_bytes * size as u64
        };
        match (index + 1..sizes.len()).rfind(is_safe) {
            Some(next) => index = next,
            None => return Ok(index),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_searches_respect_the_budget_and_use_most_of_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let batch_size = random.usize(1..300);
            let sizes: Vec<_> = (1..=batch_size)
                .filter(|size| batch_size.is_multiple_of(*size))
                .collect();
            let (fixed_bytes, sample_bytes) = (random.u64(..200), random.u64(1..100));
            let get_bytes = |size: usize| fixed_bytes + sample_bytes * size as u64;
            let budget = get_bytes(1) + random.u64(..10_000);

            let expected = sizes.iter().rposition(|&size| get_bytes(size) <= budget);
            let index = search_by_attempts(&sizes, |size| Ok(get_bytes(size) <= budget));
            assert_eq!(index.ok(), expected);

            let measure_bytes = |size| {
                assert!(get_bytes(size) <= budget, "the process would be killed");
                Ok(get_bytes(size))
            };
            let index = search_by_measurements(&sizes, budget, measure_bytes).unwrap();
            if let Some(&next) = sizes.get(index + 1) {
                assert!(get_bytes(sizes[index]) * next as u64 > budget * sizes[index] as u64);
            }
        }
    }
}
