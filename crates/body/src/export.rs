//! Writes people as image files with an npz of labels, for programs other than Baton.

use crate::BETA_COUNT;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_config::Size;
use baton_data::Source;
use baton_people::{BODY, BUILTIN_BETAS_MARKER, FIRST_EXTRA_KEYPOINT, Person};
use image::RgbImage;
use image::codecs::jpeg::JpegEncoder;
use npyz::{AutoSerialize, DType, Serialize, WriteOptions, WriterBuilder};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

const JPEG_QUALITY: u8 = 95;

/// Writes `directory/<name>.npz` in ProHMR's layout (`scale` in pixels), and each image as
/// `directory/image_directory/<name>-<index>.<extension>`, in the format that the extension names. The shape
/// values are marked as those of the built-in body.
pub fn write_dataset(
    source: &dyn Source<Person>,
    crop_size: usize,
    directory: &Path,
    name: &str,
    extension: &str,
) -> Result<()> {
    let image_directory = directory.join("images");
    fs::create_dir_all(&image_directory)
        .with_context(|| format!("cannot create {}", image_directory.display()))?;
    let (mut names, mut people) = (Vec::new(), Vec::new());
    for index in 0..source.len() {
        let (image, person) = source.load(index, Size::square(crop_size))?;
        let file_name = format!("{name}-{index:07}.{extension}");
        let path = image_directory.join(&file_name);
        write_image(&image.to_rgb()?, &path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        names.push(file_name);
        people.push(person);
    }
    write_labels(&names, &people, &directory.join(format!("{name}.npz")))
}

fn write_image(image: &RgbImage, path: &Path) -> Result<()> {
    if image::ImageFormat::from_path(path)? != image::ImageFormat::Jpeg {
        return Ok(image.save(path)?);
    }
    let mut bytes = Vec::new();
    JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY).encode_image(image)?;
    Ok(fs::write(path, bytes)?)
}

fn write_labels(names: &[String], people: &[Person], path: &Path) -> Result<()> {
    let person_count = people.len();
    let iter_people = || people.iter();
    let mut file = NpzWriter::create(path)?;
    file.write_strings("imgname", names)?;
    file.write_array(
        "center",
        &[person_count, 2],
        iter_people().flat_map(|person| person.center),
    )?;
    file.write_array(
        "scale",
        &[person_count],
        iter_people().map(Person::longer_side),
    )?;
    for (group, range) in [
        ("body", 0..FIRST_EXTRA_KEYPOINT),
        ("extra", FIRST_EXTRA_KEYPOINT..BODY.keypoint_count()),
    ] {
        let keypoints_2d =
            iter_people().flat_map(|person| person.keypoints_2d[range.clone()].as_flattened());
        let keypoints_3d =
            iter_people().flat_map(|person| person.keypoints_3d[range.clone()].as_flattened());
        file.write_array(
            &format!("{group}_keypoints_2d"),
            &[person_count, range.len(), 3],
            keypoints_2d,
        )?;
        file.write_array(
            &format!("{group}_keypoints_3d"),
            &[person_count, range.len(), 4],
            keypoints_3d,
        )?;
    }
    let poses = iter_people()
        .flat_map(|person| {
            person
                .pose
                .clone()
                .unwrap_or(vec![[0.0; 3]; BODY.joint_count()])
        })
        .flatten();
    file.write_array("body_pose", &[person_count, BODY.joint_count() * 3], poses)?;
    file.write_array(
        "has_body_pose",
        &[person_count],
        iter_people().map(|person| f32::from(person.pose.is_some())),
    )?;
    file.write_array(
        "betas",
        &[person_count, BETA_COUNT],
        iter_people().flat_map(|person| person.betas.clone().unwrap_or(vec![0.0; BETA_COUNT])),
    )?;
    file.write_array(
        "has_betas",
        &[person_count],
        iter_people().map(|person| f32::from(person.betas.is_some())),
    )?;
    file.write_array(BUILTIN_BETAS_MARKER, &[], [1u8])?;
    file.finish()
}

/// A compressed npz archive that is being written.
pub struct NpzWriter {
    path: PathBuf,
    archive: ZipWriter<BufWriter<File>>,
}

impl NpzWriter {
    /// Starts an archive, replacing any file at `path`.
    pub fn create(path: &Path) -> Result<Self> {
        let file =
            File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self {
            path: path.to_owned(),
            archive: ZipWriter::new(BufWriter::new(file)),
        })
    }

    /// Adds a numeric array from its elements in row-major order.
    pub fn write_array<T: AutoSerialize>(
        &mut self,
        name: &str,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> Result<()> {
        self.write_member(name, T::default_dtype(), shape, values)
    }

    /// Adds a one-dimensional array of Unicode strings.
    pub fn write_strings(&mut self, name: &str, values: &[String]) -> Result<()> {
        let width = values
            .iter()
            .map(|value| value.chars().count())
            .fold(1, usize::max);
        let dtype = DType::Plain(format!("<U{width}").parse()?);
        self.write_member(
            name,
            dtype,
            &[values.len()],
            values.iter().map(String::as_str),
        )
    }

    /// Writes the archive's directory.
    pub fn finish(self) -> Result<()> {
        let result = self
            .archive
            .finish()
            .map_err(io::Error::from)
            .and_then(|mut file| file.flush());
        result.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn write_member<T: Serialize>(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> Result<()> {
        let shape: Vec<u64> = shape.iter().map(|&axis| axis as u64).collect();
        let write_entry = || -> io::Result<()> {
            let options = SimpleFileOptions::default().large_file(true);
            self.archive.start_file(format!("{name}.npy"), options)?;
            // The compressor is slow when it receives one element at a time.
            let member = BufWriter::new(&mut self.archive);
            let mut writer = WriteOptions::new()
                .dtype(dtype)
                .shape(&shape)
                .writer(member)
                .begin_nd()?;
            writer.extend(values)?;
            writer.finish()
        };
        write_entry()
            .with_context(|| format!("cannot write array `{name}` of {}", self.path.display()))
    }
}
