//! Three-dimensional vectors inside kernels.

use cubecl::prelude::*;
use cubecl_core as cubecl;

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Vec3 {
    pub x: f32,
    pub y: f32,
    pub z: f32,
}

#[cube]
impl Vec3 {
    /// The elements at `start`, `start + stride` and `start + 2 * stride`.
    pub fn load(buffer: &[f32], start: usize, stride: usize) -> Vec3 {
        Vec3 {
            x: buffer[start],
            y: buffer[start + stride],
            z: buffer[start + 2 * stride],
        }
    }

    pub fn store(self, buffer: &mut [f32], start: usize, stride: usize) {
        buffer[start] = self.x;
        buffer[start + stride] = self.y;
        buffer[start + 2 * stride] = self.z;
    }

    pub fn scale(self, factor: f32) -> Vec3 {
        Vec3 {
            x: self.x * factor,
            y: self.y * factor,
            z: self.z * factor,
        }
    }

    /// `self + other * factor`
    pub fn add_scaled(self, other: Vec3, factor: f32) -> Vec3 {
        Vec3 {
            x: self.x + other.x * factor,
            y: self.y + other.y * factor,
            z: self.z + other.z * factor,
        }
    }

    pub fn dot(self, other: Vec3) -> f32 {
        self.x * other.x + self.y * other.y + self.z * other.z
    }

    pub fn cross(self, other: Vec3) -> Vec3 {
        Vec3 {
            x: self.y * other.z - self.z * other.y,
            y: self.z * other.x - self.x * other.z,
            z: self.x * other.y - self.y * other.x,
        }
    }
}
