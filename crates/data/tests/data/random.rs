use std::collections::HashSet;

use baton_data::random::Rng;

/// Changing a stream changes what every checkpoint resumes into.
#[test]
fn streams_are_pinned() {
    let mut rng = Rng::new(1, "pin", 2, 3);
    assert_eq!(rng.next_u64(), 0x4cf507e8e4a7ffa8);
    let mut noise = [0.0; 2];
    rng.fill_uniform(&mut noise);
    assert_eq!(
        noise.map(|x| (x * 16_777_216.0) as u32),
        [11542660, 16342276]
    );
}

#[test]
fn every_part_of_the_key_matters() {
    let mut first_values = HashSet::new();
    for key in 0..512 {
        for purpose in ["", "a", "b", "ab", "ba"] {
            assert!(
                first_values.insert(Rng::new(key / 64, purpose, key / 8 % 8, key % 8).next_u64())
            );
        }
    }
}

#[test]
fn distributions_have_their_moments_and_no_serial_correlation() {
    const COUNT: usize = 200_000;
    let mut rng = Rng::new(0, "moments", 0, 0);
    let mut filled = vec![0.0; COUNT];
    rng.fill_uniform(&mut filled);
    assert!(filled.iter().all(|value| (0.0..1.0).contains(value)));
    let mut draw = |one: fn(&mut Rng) -> f32| (0..COUNT).map(|_| one(&mut rng)).collect::<Vec<_>>();
    for (values, mean, variance) in [
        (filled, 0.5, 1.0f64 / 12.0),
        (draw(Rng::uniform), 0.5, 1.0 / 12.0),
        (draw(Rng::normal), 0.0, 1.0),
        (draw(|rng| rng.range(-1.0, 5.0)), 2.0, 3.0),
        (draw(|rng| rng.below(7) as f32), 3.0, 4.0),
        (draw(|rng| rng.random_bool(0.2).into()), 0.2, 0.16),
    ] {
        let z: Vec<f64> = values
            .iter()
            .map(|&x| (f64::from(x) - mean) / variance.sqrt())
            .collect();
        let lagged =
            |lag: usize| z.iter().zip(&z[lag..]).map(|(a, b)| a * b).sum::<f64>() / COUNT as f64;
        for error in [
            z.iter().sum::<f64>() / COUNT as f64,
            lagged(0) - 1.0,
            lagged(1),
            lagged(1 << 16),
        ] {
            assert!(error.abs() < 0.015, "{error} for mean {mean}");
        }
    }
}
