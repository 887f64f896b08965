//! Image files to 8-bit RGB.
//!
//! The format is detected from the content. Alpha is dropped, grayscale is replicated and 16 bits are
//! scaled to 8. The general decoder decodes an entire file. The fast one decodes a region of a baseline
//! JPEG, and falls back to the general one for any other file and on any error.
//!
//! Entropy decoding dominates a JPEG crop, and libraries fully decode every block up to the last
//! required row. So the fast decoder has its own Huffman reader, which skips blocks several symbols at a
//! time.

mod entropy;
mod general;
mod huffman;
mod mcus;
mod quirks;
mod region;
mod upsample;

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, bail, ensure};
use baton_config::Size;
use glam::{DAffine2, DVec2};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder};
use libjpeg_turbo_rs::common::exif::parse_orientation;
use libjpeg_turbo_rs::decode::marker::{JpegMetadata, MarkerReader};

use crate::Region;
use crate::footprint::Footprint;
use crate::patch::{Patch, extent_to_size, size_to_extent};

/// The maximum number of pixels in an image. Every loader thread may hold one this large at the same time.
pub const MAX_PIXELS: usize = 1 << 27;
/// The maximum side of an image, which the warp's 16.16 fixed-point positions can address.
pub const MAX_SIDE: usize = (1 << 15) - 1;

pub(crate) fn check_size(size: Size) -> Result<()> {
    let Size { height, width } = size;
    ensure!(
        width.max(height) <= MAX_SIDE && (1..=MAX_PIXELS).contains(&(width * height)),
        "the image is {size}; the limits are 1 to {MAX_SIDE} pixels a side and {MAX_PIXELS} in all"
    );
    Ok(())
}

/// An image file whose header has been read.
pub(crate) struct Encoded<'a> {
    bytes: Cow<'a, [u8]>,
    jpeg: Option<Box<JpegMetadata>>,
    stored_size: Size,
    /// The file's tag. A malformed one counts as none.
    exif_orientation: Orientation,
    /// The orientation that decoding applies.
    orientation: Orientation,
    use_region_decoder: bool,
}

impl<'a> Encoded<'a> {
    pub fn new(bytes: Cow<'a, [u8]>) -> Result<Self> {
        let (jpeg, (width, height), exif_orientation) = catch_decoder_panic(|| {
            if !bytes.starts_with(&[0xff, 0xd8]) {
                let mut decoder = general::create_decoder(&bytes)?;
                let orientation = catch_decoder_panic(|| Ok(decoder.orientation()?)).ok();
                return Ok((None, decoder.dimensions(), orientation));
            }
            let header = MarkerReader::new(&bytes).read_markers()?;
            let dimensions = (header.frame.width.into(), header.frame.height.into());
            let orientation = (header.exif_data.as_ref())
                .and_then(|exif| Orientation::from_exif(parse_orientation(exif)?));
            Ok((Some(Box::new(header)), dimensions, orientation))
        })?;
        let stored_size = Size {
            height: height as usize,
            width: width as usize,
        };
        check_size(stored_size)?;
        Ok(Self {
            bytes,
            jpeg,
            stored_size,
            exif_orientation: exif_orientation.unwrap_or(Orientation::NoTransforms),
            orientation: Orientation::NoTransforms,
            use_region_decoder: true,
        })
    }

    /// Selects the decoder, and whether to apply the EXIF orientation.
    pub fn configure(&mut self, use_region_decoder: bool, applies_orientation: bool) {
        self.orientation = match applies_orientation {
            true => self.exif_orientation,
            false => Orientation::NoTransforms,
        };
        self.use_region_decoder = use_region_decoder;
    }

    /// Whether labels for an image of `labeled_size` fit both the stored and the upright image,
    /// although the two differ.
    pub fn has_ambiguous_orientation(&self, labeled_size: Option<Size>) -> bool {
        use Orientation::{NoTransforms, Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        match self.exif_orientation {
            NoTransforms => false,
            Rotate90 | Rotate90FlipH | Rotate270 | Rotate270FlipH => {
                labeled_size.is_none_or(|size| size.width == size.height)
            }
            _ => true,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn size(&self) -> Size {
        extent_to_size(self.to_upright().matrix2.abs() * size_to_extent(self.stored_size))
    }

    /// Decodes at least the part of `region` in `footprint`. `scale` is the number of file pixels per output pixel.
    pub fn decode(
        &self,
        region: Region,
        footprint: Footprint,
        scale: f64,
    ) -> Result<Patch<'static>> {
        let to_upright = self.to_upright();
        let region = region
            .snap_to_grid(1.0, self.size())
            .transform_by(to_upright.inverse());
        let footprint = footprint.change_coordinates(to_upright);
        let patch = catch_decoder_panic(|| {
            let header = self.jpeg.as_deref();
            let region_patch = header
                .filter(|_| self.use_region_decoder)
                .and_then(|header| region::decode(&self.bytes, header, region, footprint, scale));
            region_patch.map_or_else(|| general::decode(&self.bytes, header).map(Patch::from), Ok)
        })?;
        let region_in_image = patch.region_in_image.transform_by(to_upright);
        let mut image = DynamicImage::from(patch.into_rgb());
        image.apply_orientation(self.orientation);
        Ok(Patch {
            region_in_image,
            ..image.into_rgb8().into()
        })
    }

    /// Maps positions in the stored image to those in the oriented one.
    fn to_upright(&self) -> DAffine2 {
        let (right, down) = (DVec2::X, DVec2::Y);
        let (x_axis, y_axis) = match self.orientation {
            Orientation::NoTransforms => (right, down),
            Orientation::FlipHorizontal => (-right, down),
            Orientation::Rotate180 => (-right, -down),
            Orientation::FlipVertical => (right, -down),
            Orientation::Rotate90FlipH => (down, right),
            Orientation::Rotate90 => (down, -right),
            Orientation::Rotate270FlipH => (-down, -right),
            Orientation::Rotate270 => (-down, right),
        };
        let far_corner =
            x_axis * self.stored_size.width as f64 + y_axis * self.stored_size.height as f64;
        DAffine2::from_cols(x_axis, y_axis, (-far_corner).max(DVec2::ZERO))
    }
}

/// Converts a decoder's panic on a malformed file into an error about that file.
fn catch_decoder_panic<T>(operation: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(operation))
        .unwrap_or_else(|_| bail!("the decoder crashed on this file"))
}
