//! Synthetic occlusion (Sárándi et al., 2018): pastes cut-out objects over an image, as PARE does.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_config::Size;
use image::{Rgba, RgbaImage};
use rayon::prelude::*;
use serde::Serialize;

use super::Canvas;
use crate::random::Rng;
use crate::resize::{Filter, resize};
use crate::walk::{has_image_extension, walk_files};
use crate::{Digester, Image, Region, read_file};

/// Objects are stored at the size that suits a crop of this side, and at most this large.
const REFERENCE_SIDE: f32 = 256.0;
const MAX_OBJECT_COUNT: usize = 7;
const MAX_FILE_BYTES: u64 = 1 << 30;

/// Pascal VOC's directory of instance masks.
const VOC_MASK_DIRECTORY: &str = "SegmentationObject";
const VOC_SCALE: f32 = 0.5;
const VOC_MIN_PIXEL_COUNT: usize = 500;
/// The classes background, person and void, as palette colors and as gray indices.
const VOC_EXCLUDED_CLASSES: [[u8; 3]; 5] =
    [[0; 3], [192, 128, 128], [224, 224, 192], [15; 3], [255; 3]];

/// A cut-out object.
struct Object {
    size: Size,
    /// `[height, width, 3]` each: the color premultiplied by the opacity, and the opacity repeated.
    planes: [Vec<u8>; 2],
}

fn scale_size(size: Size, factor: f32) -> Size {
    let [height, width] =
        [size.height, size.width].map(|side| ((side as f32 * factor).round() as usize).max(1));
    Size { height, width }
}

impl Object {
    fn from_image(image: &RgbaImage, max_scale: f32) -> Result<Self> {
        let (height, width) = (image.height() as usize, image.width() as usize);
        let (mut colors, mut opacities) = (Vec::new(), Vec::new());
        for &Rgba([r, g, b, opacity]) in image.pixels() {
            colors.extend([r, g, b].map(|level| scale_level(level, opacity)));
            opacities.extend([opacity; 3]);
        }
        let (size, planes) = (Size { height, width }, [colors, opacities]);
        let scale = (REFERENCE_SIDE / height.max(width) as f32).min(max_scale);
        Self { size, planes }.resize(scale_size(size, scale))
    }

    fn resize(&self, size: Size) -> Result<Self> {
        let mut planes = [(); 2].map(|()| vec![0; size.byte_count()]);
        for (source, plane) in self.planes.iter().zip(&mut planes) {
            let (image, region) = (
                Image::borrowed(source, self.size),
                Region::from_size(self.size),
            );
            resize(&image, region, Filter::Bilinear, size, plane)?;
        }
        Ok(Self { size, planes })
    }
}

/// `level * factor / 255`, rounded.
#[inline(always)]
fn scale_level(level: u8, factor: u8) -> u8 {
    ((u16::from(level) * u16::from(factor) + 127) / 255) as u8
}

/// Where and how large one object is pasted, in pixels.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Placement {
    object_index: usize,
    left: isize,
    top: isize,
    width: usize,
    height: usize,
}

/// The objects that can be pasted, in memory.
pub struct Occluders(Vec<Object>);

/// The files that define the objects of `directory`, and whether they are Pascal VOC's masks.
fn list_object_files(directory: &Path) -> Result<(Vec<PathBuf>, bool)> {
    let mask_directory = directory.join(VOC_MASK_DIRECTORY);
    let is_voc = mask_directory.is_dir();
    ensure!(directory.is_dir(), "{directory:?} is not a directory");
    let paths = walk_files(if is_voc { &mask_directory } else { directory })?;
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.retain(|path| has_image_extension(path));
    Ok((paths, is_voc))
}

fn read_transparent_object(path: &Path) -> Result<Object> {
    let image = image::load_from_memory(&read_file(path, MAX_FILE_BYTES)?)?;
    ensure!(
        image.has_alpha(),
        "it has no alpha channel; expected cut-out objects, or Pascal VOC's directory that \
         contains {VOC_MASK_DIRECTORY}"
    );
    Object::from_image(&image.into_rgba8(), 1.0)
}

/// The objects of one image, except for people, small ones and those that its border truncates.
fn read_voc_objects(directory: &Path, mask_path: &Path) -> Result<Vec<Object>> {
    let file_name = mask_path.file_name().unwrap_or_default();
    let [instances, classes, image] = [
        mask_path.to_owned(),
        directory.join("SegmentationClass").join(file_name),
        (directory.join("JPEGImages").join(file_name)).with_extension("jpg"),
    ]
    .map(|path| Image::open(&path)?.to_rgb());
    let (instances, classes, image) = (instances?, classes?, image?);
    let (width, height) = instances.dimensions();
    ensure!(
        [&classes, &image].map(|other| other.dimensions()) == [(width, height); 2],
        "its image and its class mask do not have its size, {width} x {height}"
    );
    let mut instance_points = BTreeMap::<_, Vec<_>>::new();
    for ((x, y, instance), class) in instances.enumerate_pixels().zip(classes.pixels()) {
        if !VOC_EXCLUDED_CLASSES.contains(&class.0) {
            instance_points
                .entry(instance.0)
                .or_default()
                .push(glam::uvec2(x, y));
        }
    }
    let mut objects = Vec::new();
    for points in instance_points.into_values() {
        let (low, high) = (points.iter()).fold((points[0], points[0]), |(low, high), &point| {
            (low.min(point), high.max(point))
        });
        let is_truncated = low.min_element() == 0 || high.x + 1 == width || high.y + 1 == height;
        if points.len() >= VOC_MIN_PIXEL_COUNT && !is_truncated {
            let mut cutout = RgbaImage::new(high.x - low.x + 1, high.y - low.y + 1);
            for point in points {
                let [r, g, b] = image[point.into()].0;
                cutout[(point - low).into()] = Rgba([r, g, b, u8::MAX]);
            }
            objects.push(Object::from_image(&cutout, VOC_SCALE)?);
        }
    }
    Ok(objects)
}

impl Occluders {
    /// Reads the images with an alpha channel at any depth under `directory`. If it has a
    /// `SegmentationObject`, cuts the objects out of Pascal VOC's images instead.
    pub fn open(directory: &Path) -> Result<Self> {
        let (paths, is_voc) = list_object_files(directory)?;
        let read_objects = |path: &PathBuf| {
            match is_voc {
                true => read_voc_objects(directory, path),
                false => read_transparent_object(path).map(|object| vec![object]),
            }
            .with_context(|| format!("cannot use {path:?}"))
        };
        let objects: Vec<_> = paths.par_iter().map(read_objects).collect::<Result<_>>()?;
        let objects = Vec::from_iter(objects.into_iter().flatten());
        ensure!(!objects.is_empty(), "{directory:?} has no usable object");
        Ok(Self(objects))
    }

    /// A digest of the relative names and the sizes of the files that define the objects.
    pub fn compute_digest(directory: &Path) -> Result<String> {
        let mut digester = Digester::new("occluders");
        for path in list_object_files(directory)?.0 {
            let name = path.strip_prefix(directory)?.as_os_str().as_encoded_bytes();
            digester.add_bytes(name).add_integer(path.metadata()?.len());
        }
        Ok(digester.finish())
    }

    /// 1 to 7 objects, each scaled by 0.2 to 1 and centered anywhere in an image of `size`.
    pub fn sample_placements(&self, size: Size, rng: &mut Rng) -> Vec<Placement> {
        let image_scale = size.height.min(size.width) as f32 / REFERENCE_SIDE;
        let object_count = 1 + rng.below(MAX_OBJECT_COUNT);
        let sample_placement = |_| {
            let object_index = rng.below(self.0.len());
            let scale = image_scale * rng.range(0.2, 1.0);
            let Size { height, width } = scale_size(self.0[object_index].size, scale);
            Placement {
                object_index,
                left: rng.below(size.width) as isize - width as isize / 2,
                top: rng.below(size.height) as isize - height as isize / 2,
                width,
                height,
            }
        };
        (0..object_count).map(sample_placement).collect()
    }

    /// Blends one object into `canvas`. `placement` was sampled for the size of `canvas`.
    pub fn paste(&self, canvas: &mut Canvas, placement: Placement) -> Result<()> {
        let Placement {
            left,
            top,
            width,
            height,
            ..
        } = placement;
        let object = self.0[placement.object_index].resize(Size { height, width })?;
        let stride = 3 * canvas.size.width;
        let rows = canvas.pixels.as_flattened_mut().chunks_exact_mut(stride);
        let [canvas_x, canvas_y, object_x, object_y] =
            [left, top, -left, -top].map(|offset| offset.max(0) as usize);
        for (row, y) in rows.skip(canvas_y).zip(object_y..height) {
            let [colors, opacities] = (object.planes.each_ref())
                .map(|plane| &plane[3 * (y * width + object_x)..3 * (y + 1) * width]);
            for ((level, &color), &opacity) in
                row[3 * canvas_x..].iter_mut().zip(colors).zip(opacities)
            {
                *level = color.saturating_add(scale_level(*level, !opacity));
            }
        }
        Ok(())
    }
}
