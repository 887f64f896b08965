//! Random numbers that are a pure function of a key, so that no generator state is ever saved.
//!
//! The streams are part of the checkpoint format: a resumed run must draw what the first one would
//! have. That is why the algorithm is spelled out here and pinned by a test.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finalizer: a bijection in which every input bit affects every output bit.
pub fn mix(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// The top 24 bits, which are all that an `f32` in [0, 1) represents uniformly.
fn unit(bits: u32) -> f32 {
    (bits >> 8) as i32 as f32 / (1 << 24) as f32
}

/// A SplitMix64 stream that starts at the hash of its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rng {
    state: u64,
}

impl Rng {
    /// The stream for one `purpose` at the coordinates `a` and `b`, such as step and position.
    pub fn new(seed: u64, purpose: &str, a: u64, b: u64) -> Self {
        let words = [seed].into_iter().chain(purpose.bytes().map(u64::from));
        let state = words.chain([a, b]).fold(0u64, |state, word| {
            mix(state.wrapping_add(GOLDEN_GAMMA) ^ word)
        });
        Self { state }
    }

    /// 64 uniform bits.
    pub fn next_u64(&mut self) -> u64 {
        self.state = self.state.wrapping_add(GOLDEN_GAMMA);
        mix(self.state)
    }

    /// Uniform in [0, 1).
    pub fn uniform(&mut self) -> f32 {
        unit((self.next_u64() >> 32) as u32)
    }

    /// Uniform between `lo` and `hi`.
    pub fn range(&mut self, lo: f32, hi: f32) -> f32 {
        lo + (hi - lo) * self.uniform()
    }

    /// Uniform in `0..n`, and 0 if `n` is 0.
    pub fn below(&mut self, n: usize) -> usize {
        ((u128::from(self.next_u64()) * n as u128) >> 64) as usize
    }

    /// Standard normal, by the Box-Muller transform.
    pub fn normal(&mut self) -> f32 {
        // In f64, so that the last-bit differences between platforms' math libraries round away.
        let radius = (-2.0 * (1.0 - f64::from(self.uniform())).ln()).sqrt();
        (radius * (std::f64::consts::TAU * f64::from(self.uniform())).cos()) as f32
    }

    /// True with probability `p`.
    pub fn random_bool(&mut self, p: f32) -> bool {
        self.uniform() < p
    }

    /// Fills `values` uniformly in [0, 1), with other numbers than repeated [`Self::uniform`].
    pub fn fill_uniform(&mut self, values: &mut [f32]) {
        // A keyed 32-bit hash of the index has no dependency between elements, so it vectorizes.
        for block in values.chunks_mut(1 << 16) {
            let key = self.next_u64();
            for (value, index) in block.iter_mut().zip(0u32..) {
                let mut x = index.wrapping_mul(0x9e37_79b9).wrapping_add(key as u32);
                x = (x ^ (x >> 16)).wrapping_mul(0x21f0_aaad) ^ (key >> 32) as u32;
                x = (x ^ (x >> 15)).wrapping_mul(0x735a_2d97);
                *value = unit(x ^ (x >> 15));
            }
        }
    }
}
