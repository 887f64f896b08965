//! The properties of stochastic depth's masks.

use super::*;

fn draw_drop_rate(rng: &mut Rng) -> f64 {
    let rates = [0.1, 0.25, 0.3, 0.5, 0.55, 0.999, rng.f64()];
    rng.choice(rates).unwrap()
}

#[test]
fn each_position_is_kept_at_the_keep_rate() {
    const OFFSET_COUNT: usize = 2000;
    let rng = &mut Rng::with_seed(0);
    for _ in 0..200 {
        let (drop_rate, position) = (draw_drop_rate(rng), rng.usize(..100_000));
        let uniforms = (0..OFFSET_COUNT).map(|index| index as f32 / OFFSET_COUNT as f32);
        let kept =
            uniforms.filter(|&uniform| DropPathSampler::new(drop_rate, uniform).is_kept(position));
        let keep_rate = kept.count() as f64 / OFFSET_COUNT as f64;
        assert!(
            (keep_rate - (1.0 - drop_rate)).abs() < 1e-3,
            "{keep_rate} at {drop_rate}, position {position}"
        );
    }
}

#[test]
fn any_range_keeps_the_floor_or_the_ceiling_and_has_the_ceiling_of_slots() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..5000 {
        let (drop_rate, start, len) =
            (draw_drop_rate(rng), rng.usize(..100_000), rng.usize(1..300));
        let uniforms = [0.0, 1.0 - f32::EPSILON / 2.0, rng.f32()];
        let sampler = DropPathSampler::new(drop_rate, rng.choice(uniforms).unwrap());
        let positions = start..start + len;
        let kept_count = positions
            .clone()
            .filter(|&position| sampler.is_kept(position))
            .count();
        // The keep rate is rounded down to 32 bits.
        let mean = len as f64 * (1.0 - drop_rate) - 1e-7;
        let max_count = mean.ceil() as usize;
        assert!(
            (mean.floor() as usize..=max_count).contains(&kept_count),
            "{kept_count} of {len} at {drop_rate}"
        );

        for (has_static_shape, slot_count) in [(true, max_count), (false, kept_count.max(1))] {
            let mask = sampler.build_mask(positions.clone(), has_static_shape);
            assert_eq!([mask.samples.len(), mask.scales.len()], [slot_count; 2]);
            assert_eq!(
                mask.slots.iter().filter(|&&slot| slot >= 0.0).count(),
                slot_count
            );
            assert_eq!(
                mask.scales.iter().filter(|&&scale| scale != 0.0).count(),
                kept_count
            );
            for (slot, &sample) in mask.samples.iter().enumerate() {
                assert_eq!(mask.slots[sample as usize], slot as f32);
            }
        }
    }
}

#[test]
fn a_samples_scale_does_not_depend_on_the_world_size() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..500 {
        let (drop_rate, batch_size) = (draw_drop_rate(rng), rng.usize(3..100));
        let sampler = DropPathSampler::new(drop_rate, rng.f32());
        let expected: Vec<_> = (0..batch_size)
            .map(|position| (f64::from(sampler.is_kept(position)) / (1.0 - drop_rate)) as f32)
            .collect();
        for world_size in 1..=3 {
            let list_factors = |rank: usize| {
                let positions =
                    batch_size * rank / world_size..batch_size * (rank + 1) / world_size;
                let DropPathMask { slots, scales, .. } = sampler.build_mask(positions, true);
                slots.into_iter().map(move |slot| {
                    if slot < 0.0 {
                        0.0
                    } else {
                        scales[slot as usize]
                    }
                })
            };
            assert_eq!(
                (0..world_size).flat_map(list_factors).collect::<Vec<_>>(),
                expected
            );
        }
    }
}
