//! A lazily decoded image: only the requested region is decoded, at the requested resolution.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_config::{Config, ImageLoader, Size};
use image::RgbImage;

use crate::decode::{Encoded, check_size};
use crate::footprint::Footprint;
use crate::patch::{Patch, size_to_extent};
use crate::{Digester, Region};

/// An image in a file, a tar shard, a pack or memory.
///
/// Opening one parses its header. [`warp`](crate::warp::warp), [`resize`](crate::resize::resize) and
/// [`to_rgb`](Self::to_rgb) each decode the pixels that they need, so they report corrupt pixel data.
pub struct Image<'a> {
    content: Content<'a>,
    size: Size,
    /// The region that `content` covers. It is less than the full image only in a pack or the cache.
    stored_region: Region,
    expected_size: Option<Size>,
    path: Option<PathBuf>,
}

pub(crate) enum Content<'a> {
    Pixels(Cow<'a, [u8]>, Size),
    File(Encoded<'a>),
}

/// An image has an EXIF orientation, and neither the config nor the labels determine whether it applies.
#[derive(Debug)]
pub(crate) struct AmbiguousOrientationError;

impl fmt::Display for AmbiguousOrientationError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(
            "the image has an EXIF orientation, and its labels do not specify whether it applies; set \
             DATASETS.EXIF_ORIENTATION=true if they were made on the upright image, as in most \
             labeling tools, or false if they refer to the stored pixels",
        )
    }
}

impl std::error::Error for AmbiguousOrientationError {}

impl<'a> Image<'a> {
    /// Reads the file at `path`. Errors include the path.
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
        let image = Self::from_bytes(bytes).with_context(|| format!("cannot decode {path:?}"))?;
        Ok(Self {
            path: Some(path.into()),
            ..image
        })
    }

    /// From the bytes of an image file: a `Vec<u8>` or a `&[u8]`.
    pub fn from_bytes(bytes: impl Into<Cow<'a, [u8]>>) -> Result<Self> {
        let file = Encoded::new(bytes.into())?;
        Ok(Self::from_content(file.size(), Content::File(file)))
    }

    /// From `[height, width, 3]` pixels. Panics if their number is not that of `size`.
    pub fn borrowed(pixels: &'a [u8], size: Size) -> Self {
        assert_eq!(
            pixels.len(),
            size.byte_count(),
            "the bytes of a {size} image"
        );
        Self::from_content(size, Content::Pixels(pixels.into(), size))
    }

    fn from_content(size: Size, content: Content<'a>) -> Self {
        Self::from_region(size, Region::from_size(size), content)
    }

    /// An image of `size`, of which `content` covers `stored_region`.
    pub(crate) fn from_region(size: Size, stored_region: Region, content: Content<'a>) -> Self {
        Self {
            content,
            size,
            stored_region,
            expected_size: None,
            path: None,
        }
    }

    /// Sets the size that the labels state, which [`apply_config`](Self::apply_config) checks.
    pub fn with_expected_size(self, expected_size: Size) -> Self {
        Self {
            expected_size: Some(expected_size),
            ..self
        }
    }

    /// Applies `DATASETS.LOADER` and `DATASETS.EXIF_ORIENTATION`, which can swap the sides, and then
    /// checks the expected size. [`Mix`](crate::Mix) does this to all that a source returns.
    pub fn apply_config(mut self, config: &Config) -> Result<Self> {
        let applies_orientation = config.datasets.exif_orientation == Some(true);
        if let Content::File(file) = &mut self.content {
            ensure!(
                config.datasets.exif_orientation.is_some()
                    || !file.has_ambiguous_orientation(self.expected_size),
                AmbiguousOrientationError
            );
            file.configure(
                config.datasets.loader == ImageLoader::Fast,
                applies_orientation,
            );
            (self.size, self.stored_region) = (file.size(), Region::from_size(file.size()));
        }
        let (size, expected_size) = (self.size, self.expected_size.unwrap_or(self.size));
        ensure!(
            size == expected_size,
            "the image is {size}, but its labels are for one of {expected_size}; {}",
            if (size.height, size.width) == (expected_size.width, expected_size.height) {
                format!(
                    "if it has an EXIF orientation, set DATASETS.EXIF_ORIENTATION={}",
                    !applies_orientation
                )
            } else {
                "was it resized after labeling?".into()
            }
        );
        Ok(self)
    }

    /// The size of the full image, to which labels refer.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The file that [`open`](Self::open) read.
    pub(crate) fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// A digest of the encoded bytes, or `None` for an image of raw pixels.
    pub(crate) fn compute_file_digest(&self) -> Option<String> {
        match &self.content {
            Content::File(file) => {
                Some(Digester::new("image file").add_bytes(file.bytes()).finish())
            }
            Content::Pixels(..) => None,
        }
    }

    /// Decodes the full image at its full resolution.
    pub fn to_rgb(&self) -> Result<RgbImage> {
        let full_region = Region::from_size(self.size);
        let patch = self.decode_patch(full_region, full_region, 1.0)?;
        if patch.size == self.size {
            return Ok(patch.into_rgb());
        }
        let mut image = RgbImage::new(self.size.width as u32, self.size.height as u32);
        crate::resize::resize(
            self,
            full_region,
            crate::resize::Filter::Bilinear,
            self.size,
            &mut image,
        )?;
        Ok(image)
    }

    /// Image pixels per stored pixel, along the axis with the higher resolution.
    pub(crate) fn downscale_factor(&self) -> f64 {
        let stored_size = match &self.content {
            Content::Pixels(_, size) => *size,
            Content::File(file) => file.size(),
        };
        ((self.stored_region.max_corner() - self.stored_region.min_corner())
            / size_to_extent(stored_size))
        .min_element()
    }

    /// The rectangle of the image that the content covers.
    pub(crate) fn get_stored_region(&self) -> Region {
        self.stored_region
    }

    /// Whether the stored region contains the part of `region` that is inside the image.
    pub(crate) fn contains_region(&self, region: Region) -> bool {
        self.stored_region
            .contains(region.snap_to_grid(1.0, self.size))
    }

    /// Decodes the entire file to detect errors, at the lowest resolution that the decoder offers.
    pub(crate) fn decode_fully(&self) -> Result<Image<'_>> {
        let Patch {
            pixels,
            size,
            region_in_image,
        } = self.decode_patch(self.stored_region, self.stored_region, f64::MAX)?;
        Ok(Image::from_region(
            self.size,
            region_in_image,
            Content::Pixels(pixels, size),
        ))
    }

    /// Decodes at least `read_region`, which is `output_region` plus the filter's support. `scale` is the
    /// number of image pixels per output pixel. The result may be larger, and have a higher resolution.
    pub(crate) fn decode_patch(
        &self,
        output_region: Region,
        read_region: Region,
        scale: f64,
    ) -> Result<Patch<'_>> {
        self.decode_footprint(output_region, read_region, Footprint::UNBOUNDED, scale)
    }

    /// Like [`decode_patch`](Self::decode_patch), but the pixels outside `footprint` are unspecified.
    pub(crate) fn decode_footprint(
        &self,
        output_region: Region,
        read_region: Region,
        footprint: Footprint,
        scale: f64,
    ) -> Result<Patch<'_>> {
        check_size(self.size)?;
        ensure!(
            self.contains_region(output_region),
            "the crop reads {output_region:?}, but only {:?} is stored",
            self.stored_region
        );
        match &self.content {
            Content::Pixels(pixels, size) => Ok(Patch {
                pixels: Cow::Borrowed(pixels),
                size: *size,
                region_in_image: self.stored_region,
            }),
            Content::File(file) => {
                let file_to_image = self.stored_region.compute_pixel_transform(file.size());
                let patch = file
                    .decode(
                        read_region.transform_by(file_to_image.inverse()),
                        footprint.change_coordinates(file_to_image),
                        scale / self.downscale_factor(),
                    )
                    .with_context(|| match &self.path {
                        Some(path) => format!("cannot decode {path:?}"),
                        None => "cannot decode the image".into(),
                    })?;
                Ok(Patch {
                    region_in_image: patch.region_in_image.transform_by(file_to_image),
                    ..patch
                })
            }
        }
    }
}

impl From<RgbImage> for Image<'_> {
    fn from(pixels: RgbImage) -> Self {
        let Patch { pixels, size, .. } = pixels.into();
        Self::from_content(size, Content::Pixels(pixels, size))
    }
}

impl<'a> From<&'a RgbImage> for Image<'a> {
    fn from(pixels: &'a RgbImage) -> Self {
        let size = Size {
            height: pixels.height() as usize,
            width: pixels.width() as usize,
        };
        Self::borrowed(&pixels.as_raw()[..size.byte_count()], size)
    }
}
