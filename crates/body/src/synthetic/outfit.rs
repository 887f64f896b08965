//! The colors of one person. Channels range from 0 to 255.

use baton_data::random::Rng;
use glam::Vec3A;

use super::regions::SurfaceRegion;

const WHITE: Vec3A = Vec3A::splat(255.0);
const DARK_SKIN: Vec3A = Vec3A::new(125.0, 80.0, 55.0);
const LIGHT_SKIN: Vec3A = Vec3A::new(255.0, 215.0, 185.0);
const BLACK_HAIR: Vec3A = Vec3A::new(18.0, 15.0, 15.0);
const FAIR_HAIR: Vec3A = Vec3A::new(170.0, 120.0, 55.0);

pub struct Outfit {
    skin: Vec3A,
    hair: Vec3A,
    shirt: Vec3A,
    sleeves: Vec3A,
    trousers: Vec3A,
    shoes: Vec3A,
    has_long_hair: bool,
    /// How many of the shoulder, the elbow and the forearm are covered.
    sleeve_length: usize,
    /// How many of the knee and the shin are covered.
    trouser_length: usize,
}

/// A color of any hue, with its distance from gray scaled by `saturation`.
pub fn sample_color(rng: &mut Rng, saturation: f32) -> Vec3A {
    let saturated = Vec3A::new(rng.uniform(), rng.uniform(), rng.uniform());
    255.0 * Vec3A::splat(rng.uniform()).lerp(saturated, saturation)
}

impl Outfit {
    pub fn sample(rng: &mut Rng) -> Self {
        let fairness = rng.uniform();
        // Mid-range, so that a lighter front and a darker back both show.
        let shirt = 25.0 + 0.8 * sample_color(rng, 0.95);
        Self {
            skin: DARK_SKIN.lerp(LIGHT_SKIN, fairness),
            hair: BLACK_HAIR.lerp(FAIR_HAIR, fairness * rng.uniform().powi(2)),
            shirt,
            sleeves: if rng.random_bool(0.3) {
                sample_color(rng, 0.95)
            } else {
                shirt
            },
            trousers: sample_color(rng, 0.65),
            shoes: sample_color(rng, 0.35),
            has_long_hair: rng.random_bool(0.4),
            sleeve_length: [0, 1, 1, 1, 2, 3, 3][rng.below(7)],
            trouser_length: [0, 0, 1, 2, 2, 2][rng.below(6)],
        }
    }

    /// The colors that must contrast with the background, as they look in average light.
    pub fn list_main_colors(&self) -> [Vec3A; 4] {
        [self.skin, self.shirt, self.sleeves, self.trousers].map(|color| 0.8 * color)
    }

    pub fn get_color(&self, region: SurfaceRegion) -> Vec3A {
        let select_color =
            |is_covered: bool, color: Vec3A| if is_covered { color } else { self.skin };
        match region {
            SurfaceRegion::Skin => self.skin,
            SurfaceRegion::Hair => self.hair,
            SurfaceRegion::Nape => select_color(self.has_long_hair, self.hair),
            SurfaceRegion::Eye => BLACK_HAIR,
            SurfaceRegion::Mouth => self.skin * Vec3A::new(0.75, 0.4, 0.45),
            // In a small crop the face is a few pixels, too few to distinguish front from back.
            SurfaceRegion::Chest => self.shirt.lerp(WHITE, 0.55),
            SurfaceRegion::Flank => self.shirt,
            SurfaceRegion::Back => 0.7 * self.shirt,
            SurfaceRegion::Shoulder => select_color(self.sleeve_length > 0, self.sleeves),
            SurfaceRegion::Elbow => select_color(self.sleeve_length > 1, self.sleeves),
            SurfaceRegion::Forearm => select_color(self.sleeve_length > 2, self.sleeves),
            SurfaceRegion::Hips => self.trousers,
            SurfaceRegion::Knee => select_color(self.trouser_length > 0, self.trousers),
            SurfaceRegion::Shin => select_color(self.trouser_length > 1, self.trousers),
            SurfaceRegion::Shoe => self.shoes,
        }
    }
}
